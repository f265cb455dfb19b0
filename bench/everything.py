#!/usr/bin/env python3
"""Repeats every comparison of speed with llama.cpp, on files that it generates one at a time.

It needs 55 GB of disk in FOLDER, 20 GiB of memory, and on two cores some hours. Run nothing
else meanwhile. Tables go to stdout, and the drawing of speed against memory to FOLDER/budgets.svg.
With --card it runs a graphics card's comparisons instead, against a CUDA build of llama.cpp.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from programs import HERE, add_headrace_options

# For each file: make_model.py's flags, and the scripts to run on it.
PLAN = {
    "--layers 16": [
        "compare.py resident {model} --llama-bench {llama}/llama-bench {ik}",
        "serve.py {model} --llama-server {llama}/llama-server",
        "streaming.py prefill {model} --tokens 4096 --mem 2.5G",
    ],
    **{
        f"--layers 16 --experts 64 --expert-type {kind}": [
            "compare.py resident {model} --prompt 0 --llama-bench {llama}/llama-bench {ik}"
        ]
        for kind in ("IQ2_XS", "Q2_K", "IQ4_XS")
    },
    "--layers 4 --experts 32": ["kv.py speed {model} --tokens 32768 --types f16 tq4"],
    "--preset 35b": [
        "streaming.py techniques {model} --resident {twin}",
        "budgets.py {model} {folder}/budgets.svg --llama-completion {llama}/llama-completion",
    ],
    "--preset gemma-e4b": ["compare.py resident {model} --llama-bench {llama}/llama-bench"],
    "--preset gemma-26b": ["compare.py resident {model} --llama-bench {llama}/llama-bench"],
    "--preset flash-512": ["streaming.py techniques {model} --mem 8G --resident {twin}"],
}
CARD_PLAN = {
    "--preset 35b": [
        *(
            f"gpu.py {setting} {{model}} --llama {{llama}}"
            for setting in ("whole", "split", "disk")
        ),
        "serve.py {model} --llama-server {llama}/llama-server --threads 8 --gen 256",
        "kv.py speed {model} --tokens 32768 --types f16 q8 tq4",
    ],
    "--preset gemma-e4b": ["gpu.py whole {model} --llama {llama} --gen 128"],
    "--preset gemma-26b": ["gpu.py whole {model} --llama {llama} --gen 128"],
}


def script(name: str, *words: object) -> None:
    if subprocess.run([sys.executable, HERE / name, *map(str, words)], check=False).returncode:
        sys.exit(f"{name} failed")


def main() -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    parser.add_argument("folder", type=Path)
    parser.add_argument("llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--ik-bench", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--only", default="", help="just the files whose flags hold this text")
    parser.add_argument("--card", action="store_true")
    add_headrace_options(parser)
    args = parser.parse_args()
    plan = CARD_PLAN if args.card else PLAN
    model, twin = args.folder / "generated.gguf", args.folder / "twin.gguf"
    ik = f"--ik-bench={args.ik_bench}" if args.ik_bench else ""
    names = {"model": model, "twin": twin, "llama": args.llama, "folder": args.folder, "ik": ik}
    for flags in filter(lambda flags: args.only in flags, plan):
        try:
            script("make_model.py", model, *flags.split())
            if any("{twin}" in line for line in plan[flags]):
                script("make_model.py", twin, *flags.split(), "--experts", 64)
            for line in plan[flags]:
                words = list(filter(None, (word.format(**names) for word in line.split())))
                print(f"\n## make_model.py {flags}; {' '.join(words)}\n", flush=True)
                script(*words, "--headrace", args.headrace, "--isa", args.isa)
        finally:
            model.unlink(missing_ok=True)
            twin.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
