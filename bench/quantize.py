#!/usr/bin/env python3
"""Quantises a float GGUF with headrace and with llama-quantize, and compares KL and time.

Both get the same importance matrix and the same type for each tensor: the one named wherever its
blocks divide a row, and F16 elsewhere and for the embedding and the head.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
from programs import add_headrace_options, run

TYPES = "Q8_0,Q6_K,Q5_K,Q5_1,Q5_0,Q4_K,Q4_1,Q4_0,IQ4_NL,IQ4_XS,MXFP4,Q3_K,Q2_K,Q2_0"


def matrix_widths(model: Path) -> dict[str, int]:
    """The row length of each kind of matrix in the layers, by a name such as attn_v."""
    return {
        tensor.name.split(".")[2]: int(tensor.shape[0])
        for tensor in gguf.GGUFReader(model).tensors
        if tensor.name.startswith("blk.") and tensor.tensor_type.name in ("F16", "BF16")
    }


def block_of(kind: str) -> int:
    return 256 if kind.endswith(("_K", "_XS")) else 64 if kind == "Q2_0" else 32


def timed(*words: object) -> tuple[float, float]:
    """Seconds on the clock, and on all processors together."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start, before = time.monotonic(), used()
    run(*words)
    return time.monotonic() - start, used() - before


def q2_0_saving(headrace: Path, model: Path, folder: Path) -> float:
    """The share of squared error that the search saves over a scale of max |x|."""
    small, decoded = folder / "q2_0.gguf", folder / "decoded.gguf"
    run(headrace, "quantize", model, "--type", "Q2_0", "--pure", "-o", small)
    run(headrace, "quantize", small, "--type", "F32", "-o", decoded)
    searched = plain = 0.0
    pairs = zip(gguf.GGUFReader(model).tensors, gguf.GGUFReader(decoded).tensors, strict=True)
    for old, new in pairs:
        if old.tensor_type.name in ("F16", "BF16") and old.shape[0] % block_of("Q2_0") == 0:
            x = gguf.dequantize(old.data, old.tensor_type).reshape(-1, block_of("Q2_0"))
            scale = np.abs(x).max(axis=1, keepdims=True).clip(1e-30)
            plain += float(np.square(x - scale * np.round(x / scale)).sum(dtype=np.float64))
            searched += float(np.square(x - new.data.reshape(x.shape)).sum(dtype=np.float64))
    return 1 - searched / plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-quantize", type=Path, required=True)
    parser.add_argument("--imatrix", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="unseen by the imatrix")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--types", default=TYPES)
    parser.add_argument("--threads", type=int, default=1)
    add_headrace_options(parser)
    args = parser.parse_args()
    engine = ["--threads", args.threads, "--isa", args.isa]
    widths = matrix_widths(args.model)

    with tempfile.TemporaryDirectory() as folder:
        logits, out = Path(folder, "logits.npy"), Path(folder, "model.gguf")
        text = ["-f", args.text, "-n", args.tokens, *engine]
        run(args.headrace, "eval", args.model, *text, "--logits-out", logits)

        def take_kl() -> float:
            done = run(args.headrace, "eval", out, *text, "--logits-ref", logits, "--json")
            out.unlink()
            return float(json.loads(done.stdout)["kl_mean"])

        print("| Type | KL | llama-quantize's | Ratio | Speed by clock | By CPU time |")
        print("|---|---|---|---|---|---|")
        for kind in args.types.upper().split(","):
            chosen = {name: "F16" if n % block_of(kind) else kind for name, n in widths.items()}
            rules = ",".join(f"{name}={to}" for name, to in chosen.items())
            words = ["--type", "F16", "--tensor-type", rules, "--imatrix", args.imatrix, *engine]
            ours, our_kl = (
                timed(args.headrace, "quantize", args.model, "-o", out, *words),
                take_kl(),
            )

            words = ["--imatrix", args.imatrix, "--token-embedding-type", "f16"]
            words += ["--output-tensor-type", "f16"]
            for name, to in chosen.items():
                words += ["--tensor-type", rf"\.{name}\.={to}"]
            theirs = timed(args.llama_quantize, *words, args.model, out, "Q8_0", args.threads)
            kl = take_kl()
            print(
                f"| {kind} | {our_kl:.4g} | {kl:.4g} | {our_kl / kl:.2f} "
                f"| {theirs[0] / ours[0]:.1f}x | {theirs[1] / ours[1]:.1f}x |",
                flush=True,
            )
        if "Q2_0" in args.types.upper():
            saving = q2_0_saving(args.headrace, args.model, Path(folder))
            print(f"\nQ2_0 has {saving:.1%} less squared error than with a scale of max |x|.")


if __name__ == "__main__":
    main()
