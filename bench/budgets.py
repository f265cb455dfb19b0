#!/usr/bin/env python3
"""Draws decode speed against memory, for headrace and llama.cpp, with the limit.

Each point is compare.py's streaming method: a cold file, so much memory available to either engine,
and the same greedy text. The limit is the longer of a token's bytes over RAM's speed, and the bytes
that an LRU cache misses over the disk's. The drawing needs matplotlib.
"""

import argparse
import os
from pathlib import Path

import compare
from programs import add_headrace_options

LEFT_TO_THE_SYSTEM = 0.5  # GiB of what is available, that --mem does not claim
Point = dict[str, float]


def measure(args: argparse.Namespace, gibibytes: float) -> Point:
    args.leave, args.mem = gibibytes, f"{gibibytes - LEFT_TO_THE_SYSTEM}G"
    method = compare.Streaming(args)
    engines: compare.Engines = {compare.OURS: method.ours}
    if args.llama_completion:
        engines["llama.cpp"] = method.theirs
    medians, plan = compare.race(args, engines, "--mem", args.mem)
    hits, misses = method.report["decode_expert_hits"], method.report["decode_expert_misses"]
    method.ours("--evict", "lru", "--look-ahead", "off")
    missed = method.report["decode_disk_bytes"] / method.report["decode_tokens"]
    seconds = max(plan["token_bytes"] / plan["ram_bytes_s"], missed / plan["disk_bytes_s"])
    return {name: rates["decode"] for name, rates in medians.items()} | {
        "limit": 1 / seconds,
        "inspect": plan["expected_tok_s"],
        "hit rate": hits / (hits + misses),
    }


def draw(args: argparse.Namespace, points: dict[float, Point]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "headrace", "font.size": 11}
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    styles = {compare.OURS: "C0o-", "llama.cpp": "C1s-", "limit": "k:"}
    for name, style in styles.items():
        if rates := [point[name] for point in points.values() if name in point]:
            axes.plot(list(points), rates, style, label=name)
    title = f"A file of {args.model.stat().st_size / 1e9:.0f} GB, {args.threads} threads"
    axes.set(title=title, xlabel="Memory available, GiB", ylabel="Decode, tokens a second")
    axes.set(xlim=0, ylim=0, xticks=list(points))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(args.output, metadata={"Date": None, "Creator": None})


def main() -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    parser.add_argument("model", type=Path)
    parser.add_argument("output", type=Path, help="the drawing, as in budgets.svg")
    parser.add_argument("--gib", type=float, nargs="+", default=[3, 6, 12, 18])
    parser.add_argument("--llama-completion", type=Path, help="llama.cpp's llama-completion")
    parser.add_argument("--threads", type=compare.positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--runs", type=compare.positive, default=3)
    parser.add_argument("--gen", type=compare.positive, default=192)
    add_headrace_options(parser)
    args = parser.parse_args()
    points: dict[float, Point] = {}
    for gibibytes in args.gib:
        point = measure(args, gibibytes)
        if not points:
            print("| GiB |", " | ".join(point), "|\n" + "|---" * (len(point) + 1) + "|")
        print(f"| {gibibytes:g} |", " | ".join(f"{x:.2f}" for x in point.values()), "|", flush=True)
        points[gibibytes] = point
    draw(args, points)


if __name__ == "__main__":
    main()
