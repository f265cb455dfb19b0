#!/usr/bin/env python3
"""Measures what hides the disk. The settings take turns, and the medians are reported.

techniques  Greedy decode with each technique on and off, beside the limit that an LRU cache sets.
bias        A text through decode at each routing bias, against exact routing.
prefill     A prompt inside --mem, against the same prompt with the whole model in memory.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

from programs import add_headrace_options, headrace

Settings = dict[str, tuple[object, ...]]
RESIDENT = "fewer experts, all in RAM"


def take_turns(args: argparse.Namespace, stage: str, settings: Settings, *work: Any) -> Any:
    """For each setting, the report of its run of median speed."""
    twin = argparse.Namespace(**vars(args) | {"model": args.resident})
    turns = [
        {
            name: headrace(twin if name == RESIDENT else args, *work, *words)
            for name, words in settings.items()
        }
        for _ in range(args.runs)
    ]
    return {
        name: sorted((turn[name] for turn in turns), key=lambda r: r[f"{stage}_tok_s"])[
            args.runs // 2
        ]
        for name in settings
    }


def hit_rate(report: Any) -> float:
    hits = int(report["decode_expert_hits"])
    return hits / (hits + int(report["decode_expert_misses"]))


def techniques(args: argparse.Namespace) -> None:
    settings: Settings = {
        "LRU, no look-ahead": ("--evict", "lru", "--look-ahead", "off", "--pack", "off"),
        "the learning cache": ("--look-ahead", "off", "--pack", "off"),
        "and look-ahead": ("--pack", "off"),
        "and `--draft auto`": ("--pack", "off", "--draft", "auto"),
    }
    if args.pack:
        settings["look-ahead and a pack"] = ("--pack", args.pack)
    settings = {name: ("--mem", args.mem, *words) for name, words in settings.items()}
    if args.resident:
        settings[RESIDENT] = ()
    work = "--raw", "-p", "a", "-n", args.tokens, "--temp", 0, "--draft", "off"
    reports = take_turns(args, "decode", settings, "run", *work)
    print("| Setting | Tokens a second | Hit rate | Read a token | Waiting for the disk |")
    print("|---|---|---|---|---|")
    for name, r in reports.items():
        read, wait = r["decode_disk_bytes"] / r["decode_tokens"], r["decode_phase_ms"]["disk"]
        figures = f"{hit_rate(r):.0%} | {read / 1e6:.0f} MB | {wait:.1f} ms"
        print(f"| {name} | {r['decode_tok_s']:.2f} | {figures} |")
    lru = reports["LRU, no look-ahead"]
    disk = max(headrace(args, "inspect")["disk_bytes_s"] for _ in range(3))
    reading = 1000 * lru["decode_disk_bytes"] / lru["decode_tokens"] / disk
    print(f"\nLRU's misses take {reading:.1f} ms a token at {disk / 1e9:.1f} GB/s")
    if args.resident:
        limit = min(1000 / reading, reports[RESIDENT]["decode_tok_s"])
        share = reports["and look-ahead"]["decode_tok_s"] / limit
        print(f"The limit is {limit:.2f} tokens a second; with look-ahead we reach {share:.0%}")


def bias(args: argparse.Namespace) -> None:
    settings: Settings = {str(b): ("--route-bias", b) for b in args.biases}
    with tempfile.TemporaryDirectory() as scratch:
        text, exact = ("-f", args.text, "-n", args.tokens), Path(scratch, "exact.npy")
        headrace(args, "eval", *text, "--logits-out", exact)
        work = *text, "--prefill", 1, "--logits-ref", exact, "--mem", args.mem
        reports = take_turns(args, "decode", {"0": ()} | settings, "eval", *work)
    plain = reports["0"]
    print("| Bias | Hit rate | Misses | Tokens a second | KL | Perplexity | Change |")
    print("|---|---|---|---|---|---|---|")
    for name, r in reports.items():
        misses = r["decode_expert_misses"] / plain["decode_expert_misses"] - 1
        speed = f"{hit_rate(r):.0%} | {misses:+.0%} | {r['decode_tok_s']:.1f}"
        quality = f"{r['kl_mean']:.4f} | {r['ppl']:.3f} | {r['ppl'] / plain['ppl'] - 1:+.2%}"
        print(f"| {name} | {speed} | {quality} |")
    noise = math.sqrt(2 * max(r["kl_mean"] for r in reports.values()) / args.tokens)
    print(f"\nThe change in perplexity has a standard error of up to about {noise:.2%}")


def prefill(args: argparse.Namespace) -> None:
    settings: Settings = {"streamed": ("--mem", args.mem), "resident": ()}
    work = "--prompt", args.tokens, "--gen", 0, "--reps", 1
    reports = take_turns(args, "prefill", settings, "bench", *work)
    for name, r in reports.items():
        read, wait = r["prefill_disk_bytes"] / 1e9, r["prefill_phase_ms"]["disk"]
        print(f"{name}: {r['prefill_tok_s']:.1f} tokens a second, {read:.1f} GB read,", end=" ")
        print(f"{wait:.2f} ms a token waiting for the disk")


def main() -> None:
    measures = {measure.__name__: measure for measure in (techniques, bias, prefill)}
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--mem", default="5.5G")
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--pack", type=Path, help="from 'headrace pack'")
    parser.add_argument(
        "--resident", type=Path, help="the same model with so few experts that it fits"
    )
    parser.add_argument("--biases", type=float, nargs="+", default=[0.25, 0.5, 1, 2, 4])
    add_headrace_options(parser)
    args = parser.parse_args()
    if args.measure == "bias" and not args.text:
        parser.error("bias needs a text")
    measures[args.measure](args)


if __name__ == "__main__":
    main()
