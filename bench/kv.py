#!/usr/bin/env python3
"""Measures each way of storing keys and values.

quality  KL to f32 keys and values, over the first --tokens of a text.
speed    Decode after --tokens of random ids.
"""

import argparse
import tempfile
from pathlib import Path

from programs import add_headrace_options, headrace


def quality(args: argparse.Namespace) -> None:
    print("| Type | Bytes | KL, mean | Median | Same top token | Perplexity |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        text, exact = ("-f", args.text, "-n", args.tokens), Path(scratch, "exact.npy")
        headrace(args, "eval", "--kv", "f32", *text, "--logits-out", exact)
        for kv in args.types:
            r = headrace(args, "eval", "--kv", kv, *text, "--logits-ref", exact)
            figures = (
                f"{r['kl_mean']:.2g} | {r['kl_median']:.2g} | {r['top1']:.1%} | {r['ppl']:.3f}"
            )
            print(f"| {kv} | {r['kv_bytes'] / 2**20:.0f} MiB | {figures} |", flush=True)


def speed(args: argparse.Namespace) -> None:
    print("| Type | Tokens a second | Attention, ms a token |\n|---|---|---|")
    for kv in args.types:
        work = "--depth", args.tokens, "--prompt", 0, "--gen", 32, "--reps", 7
        r = headrace(args, "bench", "--kv", kv, *work)
        attention = r["decode_phase_ms"]["attention"]
        print(f"| {kv} | {r['decode_tok_s']:.1f} | {attention:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--types", nargs="+", default=["f16", "q8", "q8,tq4", "tq4", "tq3", "tq2"])
    add_headrace_options(parser)
    args = parser.parse_args()
    if args.measure == "quality" and not args.text:
        parser.error("quality needs a text")
    (quality if args.measure == "quality" else speed)(args)


if __name__ == "__main__":
    main()
