#!/usr/bin/env python3
"""Measures how far headrace's and llama.cpp's predictions lie from a float model's.

The reference is transformers in float32, on the first tokens of a text, as one sequence. Each
figure is KL(reference || engine) over the whole vocabulary, in float64, after every one of those
tokens. Both engines read the same ids through prefill, with their default f16 keys and values.
Making the reference needs the packages of tests/fixtures/requirements.txt.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from programs import add_headrace_options, run

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Reference:
    text: str  # of exactly these tokens
    tokens: NDArray[np.int64]
    logits: Logits


def write_reference(path: Path, folder: Path, text: str, count: int) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoded = tokenizer(text, return_offsets_mapping=True)
    if len(encoded.input_ids) < count:
        sys.exit(f"the text has only {len(encoded.input_ids)} tokens: lower --tokens")
    tokens, end = encoded.input_ids[:count], encoded.offset_mapping[count - 1][1]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0].numpy()
    draft = path.with_name(f"{path.name}.part")
    with draft.open("wb") as file:
        np.savez(file, folder=str(folder), text=text[:end], tokens=tokens, logits=logits)
    draft.rename(path)


def load_reference(args: argparse.Namespace, scratch: Path) -> Reference:
    path, folder = args.keep or scratch / "reference.npz", args.folder.resolve()
    text = args.text.read_text(encoding="utf-8-sig")
    if not path.exists():
        write_reference(path, folder, text, args.tokens)
    saved = np.load(path)
    same_text = text.startswith(str(saved["text"])) and len(saved["tokens"]) == args.tokens
    if not same_text or str(saved["folder"]) != str(folder):
        sys.exit(f"{path} belongs to another model, text or length: remove it")
    return Reference(str(saved["text"]), saved["tokens"], saved["logits"])


def our_logits(
    args: argparse.Namespace, model: Path, reference: Reference, scratch: Path
) -> Logits:
    tokens, out = scratch / "tokens.txt", scratch / "logits.npy"
    tokens.write_text(" ".join(map(str, reference.tokens)))
    run(args.headrace, "eval", model, "--tokens", tokens, "--logits-out", out, "--isa", args.isa)
    return np.asarray(np.load(out), np.float32)


def their_logits(program: Path, model: Path, reference: Reference, scratch: Path) -> Logits:
    """llama-results takes only text, but it records the ids that it made of it."""
    out, count = scratch / "results.gguf", len(reference.tokens)
    run(
        program,
        "-m",
        model,
        "-p",
        reference.text,
        "-c",
        count + 8,
        "-b",
        count + 8,
        "--output",
        out,
    )
    saved = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out).tensors}
    if not np.array_equal(saved["tokens"], reference.tokens):
        sys.exit(f"llama.cpp splits the text into other tokens with {model}: try another text")
    return np.array(saved["logits"], np.float32).reshape(count, -1)


def log_softmax(row: Logits) -> NDArray[np.float64]:
    shifted = row.astype(np.float64) - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def print_row(
    model: Path, engine: str, reference: Reference, logits: Logits
) -> tuple[float, float]:
    """Returns the mean and the median."""
    rows = zip(map(log_softmax, reference.logits), map(log_softmax, logits), strict=True)
    kl = [float((np.exp(p) * (p - q)).sum()) for p, q in rows]
    mean, median, tail = float(np.mean(kl)), float(np.median(kl)), np.quantile(kl, 0.9)
    same = np.mean(reference.logits.argmax(axis=1) == logits.argmax(axis=1))
    print(f"| {model.name} | {engine} | {mean:.3g} | {median:.3g} | {tail:.3g} | {same:.1%} |")
    return mean, median


def compare(args: argparse.Namespace, scratch: Path) -> None:
    reference = load_reference(args, scratch)
    print(f"KL to transformers in float32, at all {args.tokens} positions of {args.text.name}\n")
    print("| File | Engine | Mean | Median | 90th percentile | Same top token |")
    print("|---|---|---|---|---|---|")
    for model in [args.folder, *args.gguf]:
        ours = print_row(model, "headrace", reference, our_logits(args, model, reference, scratch))
        if args.llama_results and model.is_file():
            logits = their_logits(args.llama_results, model, reference, scratch)
            theirs = print_row(model, "llama.cpp", reference, logits)
            print(f"| | ratio | {ours[0] / theirs[0]:.3f} | {ours[1] / theirs[1]:.3f} | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the float model, as a Hugging Face folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("gguf", type=Path, nargs="*", help="conversions of that model")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--keep", type=Path, metavar="F.npz", help="save or reuse the reference")
    parser.add_argument("--llama-results", type=Path, help="llama.cpp's llama-results")
    add_headrace_options(parser)
    args = parser.parse_args()
    if not args.folder.is_dir() or args.tokens < 1:
        parser.error("give a model folder, and at least one token")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            compare(args, Path(scratch))
    except (OSError, UnicodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
