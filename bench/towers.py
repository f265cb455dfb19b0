#!/usr/bin/env python3
"""Times Gemma 4's towers beside llama.cpp's, on a picture of 280 tokens and 30 seconds of sound.

Only the encoding counts, not the reading of weights, so the text model may have few layers:
    make_model.py text.gguf --preset gemma-e4b --layers 2
    make_model.py mmproj.gguf --preset gemma-e4b --mmproj F16
"""

import argparse
import re
import sys
import tempfile
import wave
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from compare import OURS, Engines, Rates, headrace, interleave, print_table
from programs import add_headrace_options, run

# Neither engine resizes a picture of 20 by 14 tokens.
WIDTH, HEIGHT, RATE, SECONDS = 960, 672, 16000, 30
TOKENS = {"image": 280, "audio": 750}


def write_image(path: Path, rng: np.random.Generator) -> None:
    rows = rng.integers(0, 256, (HEIGHT, 1 + 3 * WIDTH), np.uint8)
    rows[:, 0] = 0  # no filter
    header = WIDTH.to_bytes(4) + HEIGHT.to_bytes(4) + bytes([8, 2, 0, 0, 0])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_audio(path: Path, rng: np.random.Generator) -> None:
    with wave.open(str(path), "wb") as out:
        out.setparams((1, 2, RATE, 0, "NONE", ""))
        out.writeframes(rng.integers(-4000, 4000, RATE * SECONDS, np.int16).tobytes())


def ours(args: argparse.Namespace, files: dict[str, Path]) -> Rates:
    rates = {}
    for kind, path in files.items():
        words = "--mmproj", args.mmproj, f"--{kind}", path, "--raw", "-p", "a", "-n", 1
        result = headrace(args, "run", *words)
        read = result["prefill_tokens"]
        if read != TOKENS[kind] + 3:  # two markers and the text
            sys.exit(f"headrace read {read} tokens for the {kind}")
        rates[kind] = 1e3 * TOKENS[kind] / (read * result["prefill_phase_ms"]["towers"])
    return rates


def theirs(args: argparse.Namespace, files: dict[str, Path], attention: str) -> Rates:
    rates = {}
    for kind, path in files.items():
        words = "--mmproj", args.mmproj, f"--{kind}", path, "-p", "a", "-n", 1, "-fa", attention
        rest = "-t", args.threads, "-c", 2048, "--jinja", "--no-warmup", "--verbose"
        log = run(args.llama / "llama-mtmd-cli", "-m", args.model, *words, *rest).stderr
        tokens = sum(map(int, re.findall(r"n_tokens_batch = (\d+)", log)))
        if tokens != TOKENS[kind]:
            sys.exit(f"llama.cpp made {tokens} tokens of the {kind}")
        rates[kind] = 1e3 * tokens / sum(map(int, re.findall(r"encoding done in (\d+) ms", log)))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("mmproj", type=Path)
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--flash", choices=("on", "off"), default="on", help="its attention")
    parser.add_argument("--only", choices=TOKENS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    add_headrace_options(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files = {"image": Path(scratch, "noise.png"), "audio": Path(scratch, "noise.wav")}
        write_image(files["image"], np.random.default_rng(0))
        write_audio(files["audio"], np.random.default_rng(0))
        files = {args.only: files[args.only]} if args.only else files
        engines: Engines = {OURS: partial(ours, args, files)}
        if args.llama:
            engines["llama.cpp"] = partial(theirs, args, files, args.flash)
        print_table(interleave(engines, args.runs))


if __name__ == "__main__":
    main()
