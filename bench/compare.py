#!/usr/bin/env python3
"""Times headrace beside llama.cpp and ik_llama.cpp, on one file and with the same threads.

The engines take turns, so a noisy spell hits them alike, and the median of each is reported. Build
the peers natively, and run nothing else meanwhile.

resident   Every weight is in memory: prefill and decode, or only decode after --depth tokens.
streaming  Each run starts with a cold file and --leave GiB of memory, and decodes greedily. Random
           tokens would reuse no experts, which is unfair to an engine that leans on the page cache.
"""

import argparse
import json
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from programs import HERE, add_headrace_options, run

OURS = "headrace"
Rates = dict[str, float]  # tokens a second, by "prefill" and "decode"
Engines = dict[str, Callable[[], Rates]]


def headrace(args: argparse.Namespace, *words: object, before: tuple[object, ...] = ()) -> Any:
    common = "--threads", args.threads, "--isa", args.isa, "--json"
    return json.loads(run(*before, args.headrace, words[0], args.model, *words[1:], *common).stdout)


def interleave(engines: Engines, runs: int) -> dict[str, Rates]:
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in engines}
    for turn in range(1, runs + 1):
        for name, measure in engines.items():
            for stage, rate in measure().items():
                samples[name][stage].append(rate)
                print(f"run {turn}: {name}, {stage}: {rate:.2f}", file=sys.stderr)
    return {
        name: {stage: statistics.median(rates) for stage, rates in stages.items()}
        for name, stages in samples.items()
    }


def race(args: argparse.Namespace, engines: Engines, *options: object) -> tuple[Any, Any]:
    """Runs the turns, then measures the machine; the best of three, since a limit is a peak."""
    medians = interleave(engines, args.runs)
    plans = [headrace(args, "inspect", *options) for _ in range(3)]
    best = {key: max(plan[key] for plan in plans) for key in ("ram_bytes_s", "disk_bytes_s")}
    return medians, plans[0] | best


def print_table(medians: dict[str, Rates]) -> None:
    print("\n| Engine | Stage | Tokens a second | headrace's ratio |\n|---|---|---|---|")
    for stage, ours in medians[OURS].items():
        for name, rates in medians.items():
            print(f"| {name} | {stage} | {rates[stage]:.2f} | {ours / rates[stage]:.2f} |")
    print()


def print_machine(args: argparse.Namespace, plan: Any) -> None:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{name[1] if name else os.uname().machine}, {plan['isa']}, {args.threads} threads")
    print(f"{args.model.name}: {plan['file_bytes'] / 1e9:.3g} GB; median of {args.runs} runs")


def print_limit(medium: str, bandwidth: float, token_bytes: float, rate: float) -> None:
    limit = bandwidth / token_bytes
    print(
        f"{medium} limit: {bandwidth / 1e9:.1f} GB/s over {token_bytes / 1e9:.3f} GB a token"
        f" = {limit:.1f} tokens a second; headrace reaches {rate / limit:.0%}"
    )


def our_bench(args: argparse.Namespace, prompt: int) -> Rates:
    work = "--prompt", prompt, "--gen", args.gen, "--depth", args.depth, "--reps", args.reps
    report = headrace(args, "bench", *work, "--draft", "off")
    if not report["resident"]:
        sys.exit(f"{args.model} does not fit in memory: use fewer layers, or 'streaming'")
    stages = ["prefill", "decode"] if prompt else ["decode"]
    return {stage: report[f"{stage}_tok_s"] for stage in stages}


def peer_bench(args: argparse.Namespace, program: Path, *work: object) -> Rates:
    common = "-m", args.model, "-t", args.threads, "-r", args.reps, "-o", "json"
    return {
        "decode" if test["n_gen"] else "prefill": statistics.median(test["samples_ts"])
        for test in json.loads(run(program, *common, *work).stdout)
    }


def resident(args: argparse.Namespace) -> None:
    prompt = 0 if args.depth else args.prompt
    work: tuple[object, ...] = "-p", prompt, "-n", args.gen
    engines: Engines = {OURS: partial(our_bench, args, prompt)}
    if args.llama_bench:
        flags = *work, "-d", args.depth, "-fa", "on"
        engines["llama.cpp"] = partial(peer_bench, args, args.llama_bench, *flags)
    if args.ik_bench:
        if args.depth:
            work = "-p", 0, "-n", 0, "-gp", f"{args.depth},{args.gen}"
        flags = *work, "-fa", 1, "-rtr", 1
        engines["ik_llama.cpp -rtr 1"] = partial(peer_bench, args, args.ik_bench, *flags)
    medians, plan = race(args, engines)
    print_machine(args, plan)
    print(f"Prefill of {prompt} tokens, decode of {args.gen}, depth {args.depth}")
    print_table(medians)
    token_bytes = plan["token_bytes"] + args.depth * plan["kv_bytes_per_token"]
    print_limit("RAM", plan["ram_bytes_s"], token_bytes, medians[OURS]["decode"])


class Streaming:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.texts: set[str] = set()
        self.report: Any = None

    def cold_start(self) -> tuple[object, ...]:
        """Drops the model from the page cache. Returns the words that hold the spare memory."""
        model = self.args.model
        for path in filter(Path.is_file, model.iterdir() if model.is_dir() else [model]):
            with path.open("rb") as file:
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return sys.executable, HERE / "hold_memory.py", self.args.leave

    def note(self, text: str) -> None:
        """Keeps the ASCII only, as each engine mends stray bytes in its own way."""
        self.texts.add(re.sub(r"[^!-~]", "", text))

    def ours(self, *options: object) -> Rates:
        work = "--raw", "-p", "a", "-n", self.args.gen, "--temp", 0, "--draft", "off"
        limit = "--mem", self.args.mem, *options
        self.report = headrace(self.args, "run", *work, *limit, before=self.cold_start())
        self.note(self.report["text"])
        return {"decode": self.report["decode_tok_s"]}

    def theirs(self) -> Rates:
        args = self.args
        work = "-m", args.model, "-t", args.threads, "-p", "a", "-n", args.gen, "--temp", 0
        flags = "-no-cnv", "--no-display-prompt", "--no-repack", "-fa", "on", "-c", args.gen + 320
        done = run(*self.cold_start(), args.llama_completion, *work, *flags)
        self.note(done.stdout)
        rate = re.search(r": +eval time .* ([\d.]+) tokens per second", done.stderr)
        if not rate:
            sys.exit(f"{args.llama_completion} printed no 'eval time'")
        return {"decode": float(rate[1])}


def streaming(args: argparse.Namespace) -> None:
    method = Streaming(args)
    engines: Engines = {OURS: method.ours}
    if args.llama_completion:
        engines["llama.cpp"] = method.theirs
    medians, plan = race(args, engines, "--mem", args.mem)
    print_machine(args, plan)
    print(f"{args.leave:g} GiB available, --mem {args.mem}, decode of {args.gen} tokens")
    print_table(medians)
    report, rate = method.report, medians[OURS]["decode"]
    hits, misses = report["decode_expert_hits"], report["decode_expert_misses"]
    print_limit("RAM", plan["ram_bytes_s"], plan["token_bytes"], rate)
    if misses:
        token_bytes = report["decode_disk_bytes"] / report["decode_tokens"]
        print_limit("Disk", plan["disk_bytes_s"], token_bytes, rate)
        print(f"{hits / (hits + misses):.0%} of experts hit")
    if len(method.texts) == 1:
        print("Every run decoded the same text")
    else:
        shared = len(os.path.commonprefix(list(method.texts)))  # noqa: RUF071 (text, not paths)
        print(f"The texts differ after {shared} of {max(map(len, method.texts))} characters")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    methods = parser.add_subparsers(required=True, metavar="resident|streaming")
    in_memory, from_disk = methods.add_parser("resident"), methods.add_parser("streaming")
    for method, function, tokens in (in_memory, resident, 32), (from_disk, streaming, 192):
        method.set_defaults(function=function)
        method.add_argument("model", type=Path)
        add_headrace_options(method)
        method.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
        method.add_argument("--runs", type=positive, default=3, help="turns that each engine takes")
        method.add_argument("--gen", type=positive, default=tokens, help="tokens to decode")
    in_memory.add_argument("--llama-bench", type=Path, help="llama.cpp's llama-bench")
    in_memory.add_argument("--ik-bench", type=Path, help="ik_llama.cpp's llama-bench")
    in_memory.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    in_memory.add_argument("--depth", type=int, default=0)
    in_memory.add_argument("--reps", type=positive, default=1, help="repeats within a turn")
    from_disk.add_argument("--llama-completion", type=Path, help="llama.cpp's llama-completion")
    from_disk.add_argument("--leave", type=float, default=6, metavar="GIB")
    from_disk.add_argument("--mem", default="5.5G", help="headrace's budget")
    args = parser.parse_args()
    args.function(args)


if __name__ == "__main__":
    main()
