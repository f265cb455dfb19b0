#!/usr/bin/env python3
"""Writes a model of real geometry and random weights, to measure speed and memory.

The presets are Qwen3.5, but for those named after another family. The text means nothing.
A GGUF has the types of a Q4_K_M file and loads in llama.cpp; an MLX folder has
4 bits in groups of 64, and 8-bit routers.

Greedy decoding counts up through the vocabulary, because the head's row for a token is the
embedding of the one before. Embeddings drift slowly from one id to the next, so experts recur, as
they do in prose. Quote the hit rate with any streaming speed.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import flash_model
import gemma_model
import gguf
import numpy as np
import qwen_parts as qwen
import random_blocks as blocks
import tower_model
from dealing import (
    CONTROLS,
    MERGE,
    TEMPLATE,
    Matrix,
    Small,
    Tensor,
    deal,
    norm,
    plain_tokens,
    write_tensors,
)
from qwen_parts import Shape
from random_blocks import SPAN

MLX_PREFIX = "language_model.model."


PRESETS = {
    "tiny": Shape(4, 512, 4, 2, 16, 256, experts=32, used=4, vocabulary=2048),
    "27b": Shape(64, 5120, 24, 4, 48, 17408),
    "35b": Shape(40, 2048, 16, 2, 32, 512, experts=256, used=8),
    "122b": Shape(48, 3072, 32, 2, 64, 1024, experts=256, used=8),
    "397b": Shape(60, 4096, 32, 2, 64, 1024, experts=512, used=10),
}
EVERY_PRESET: dict[str, Any] = PRESETS | gemma_model.PRESETS | flash_model.PRESETS


def tensors(s: Shape, expert_type: str | None, rng: np.random.Generator) -> Iterator[Tensor]:
    table, picks = (s.vocabulary, s.width), qwen.drifting_picks(s, rng)
    yield Matrix("token_embd", f"{MLX_PREFIX}embed_tokens", table, "Q6_K", s.width**0.5, 4, picks)
    yield Matrix("output", "language_model.lm_head", table, "Q6_K", 2, 4, np.roll(picks, 1, axis=0))
    yield norm("output_norm", f"{MLX_PREFIX}norm", s.width)
    for i in range(s.layers + s.mtp):
        finer = "Q6_K" if i % 2 else "Q4_K"
        attends = (i + 1) % qwen.ATTENTION_EVERY == 0 or i == s.layers
        for tensor in (
            *(qwen.mtp_stages(s) if i == s.layers else ()),
            norm("attn_norm", "input_layernorm", s.width),
            *(qwen.attention(s) if attends else qwen.delta_net(s, finer, rng)),
            norm("post_attention_norm", "post_attention_layernorm", s.width),
            *qwen.feed_forward(s, finer, expert_type),
        ):
            mlx_name = f"{MLX_PREFIX}layers.{i}.{tensor.mlx_name}"
            yield replace(tensor, gguf_name=f"blk.{i}.{tensor.gguf_name}", mlx_name=mlx_name)


def write_gguf(path: Path, s: Shape, plan: list[Tensor], rng: np.random.Generator) -> None:
    out = gguf.GGUFWriter(path, "qwen35moe" if s.experts else "qwen35")
    qwen.describe_gguf(out, s)
    write_tensors(out, plan, rng)


def mlx_config(s: Shape, plan: list[Tensor]) -> dict[str, Any]:
    family = "qwen3_5_moe" if s.experts else "qwen3_5"
    rope = {
        "rope_type": "default",
        "rope_theta": qwen.ROPE_BASE,
        "mrope_section": qwen.ROPE_SECTIONS,
    }
    text = {
        "model_type": f"{family}_text",
        "num_hidden_layers": s.layers,
        "max_position_embeddings": qwen.CONTEXT,
        "hidden_size": s.width,
        "vocab_size": s.vocabulary,
        "eos_token_id": s.vocabulary - 1,
        "rms_norm_eps": qwen.EPSILON,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "head_dim": qwen.HEAD_SIZE,
        "rope_parameters": rope | {"partial_rotary_factor": qwen.ROPE_SIZE / qwen.HEAD_SIZE},
        "full_attention_interval": qwen.ATTENTION_EVERY,
        "linear_conv_kernel_dim": qwen.CONV,
        "linear_key_head_dim": qwen.DELTA_SIZE,
        "linear_value_head_dim": qwen.DELTA_SIZE,
        "linear_num_key_heads": qwen.KEY_HEADS,
        "linear_num_value_heads": s.value_heads,
    }
    if s.experts:
        text |= {"num_experts": s.experts, "num_experts_per_tok": s.used}
        text |= {"moe_intermediate_size": s.ffn, "shared_expert_intermediate_size": s.ffn}
    else:
        text["intermediate_size"] = s.ffn
    quantization: dict[str, Any] = {"group_size": blocks.MLX_GROUP, "bits": 4, "mode": "affine"}
    for tensor in plan:
        if isinstance(tensor, Matrix) and tensor.mlx_bits != 4:
            override = {"group_size": blocks.MLX_GROUP, "bits": tensor.mlx_bits}
            quantization[tensor.mlx_name] = override
    return {"model_type": family, "text_config": text, "quantization": quantization}


def mlx_tokenizer(s: Shape) -> dict[str, Any]:
    plain = plain_tokens(s.vocabulary)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    digits = {"type": "Digits", "individual_digits": True}
    vocabulary = {text: i for i, text in enumerate(plain)}
    return {
        "added_tokens": [
            {"id": i, "content": text, "special": True, **flags}
            for i, text in enumerate(CONTROLS, len(plain))
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [MERGE]},
    }


def mlx_entries(tensor: Tensor) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The name, type and shape of each entry that a tensor has in the file."""
    if isinstance(tensor, Small):
        shape = tensor.values.shape
        yield tensor.mlx_name, "BF16", (*shape, 1) if "conv1d" in tensor.mlx_name else shape
        return
    *rows, columns = tensor.shape
    yield f"{tensor.mlx_name}.weight", "U32", (*(rows or [1]), columns * tensor.mlx_bits // 32)
    for plane in ("scales", "biases"):
        yield f"{tensor.mlx_name}.{plane}", "BF16", (*(rows or [1]), columns // blocks.MLX_GROUP)


def safetensors_header(plan: list[Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "mlx"}}
    end = 0
    for name, dtype, shape in (entry for tensor in plan for entry in mlx_entries(tensor)):
        begin, end = end, end + math.prod(shape) * (4 if dtype == "U32" else 2)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def write_mlx(folder: Path, s: Shape, plan: list[Tensor], rng: np.random.Generator) -> None:
    folder.mkdir()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": CONTROLS[-1]}
    (folder / "config.json").write_text(json.dumps(mlx_config(s, plan), indent=1))
    (folder / "tokenizer.json").write_text(json.dumps(mlx_tokenizer(s)))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    stocks = {bits: blocks.mlx_stock(bits, rng) for bits in (4, 8)}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(safetensors_header(plan))
        for tensor in plan:
            if isinstance(tensor, Small):
                values = np.log(-tensor.values) if "A_log" in tensor.mlx_name else tensor.values
                file.write(blocks.float_bytes(values, "BF16").tobytes())
                continue
            spans = deal(tensor, stocks[tensor.mlx_bits], rng)
            codes, factors = np.hsplit(spans, [SPAN * tensor.mlx_bits // 8])
            for plane in (codes, *np.hsplit(factors, 2)):
                file.write(plane.tobytes())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a file or, for MLX, a folder; must be new")
    parser.add_argument("--preset", choices=EVERY_PRESET, default="35b", help="27b is dense")
    parser.add_argument("--format", choices=("gguf", "mlx"), default="gguf")
    parser.add_argument("--layers", type=int, help="in place of the preset's")
    parser.add_argument("--experts", type=int, help="in place of the preset's")
    parser.add_argument(
        "--expert-type",
        type=str.upper,
        choices=blocks.GGUF_TYPES,
        help="of the routed experts, or of a dense model's feed-forward matrices",
    )
    parser.add_argument("--mtp", action="store_true", help="add a head, which guesses wrong")
    parser.add_argument(
        "--mmproj",
        type=str.upper,
        choices=("F16", "BF16", "Q8_0"),
        help="write a Gemma preset's towers, of this type, in place of its text model",
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    used = EVERY_PRESET[args.preset].used
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")
    if args.experts is not None and not 0 < used <= args.experts:
        parser.error(f"--experts must be at least {used}" if used else "that preset is dense")
    if args.expert_type and args.format != "gguf":
        parser.error("--expert-type is for GGUF files")
    if args.format != "gguf" and args.preset not in PRESETS:
        parser.error(f"--preset {args.preset} is for GGUF files")
    if args.mtp and (args.format != "gguf" or args.preset not in PRESETS):
        parser.error("--mtp is for GGUF files of Qwen3.5")
    if args.mmproj and args.preset not in tower_model.PRESETS:
        parser.error("--mmproj is for Gemma's presets")
    if args.output.exists():
        parser.error(f"{args.output} exists: remove it, or choose another name")
    return args


def main() -> None:
    args = parse_arguments()
    s = EVERY_PRESET[args.preset]
    s = replace(s, layers=args.layers or s.layers, experts=args.experts or s.experts)
    s = replace(s, mtp=True) if args.mtp else s
    rng = np.random.default_rng(args.seed)
    write = write_gguf if args.format == "gguf" else write_mlx
    try:
        with tempfile.TemporaryDirectory(dir=args.output.parent) as scratch:
            draft = Path(scratch, "model")
            if args.mmproj:
                tower_model.write(
                    draft, tower_model.PRESETS[args.preset], s.width, args.mmproj, rng
                )
            elif args.preset in gemma_model.PRESETS:
                gemma_model.write(draft, s, args.expert_type, rng)
            elif args.preset in flash_model.PRESETS:
                flash_model.write(draft, s, args.expert_type, rng)
            else:
                write(draft, s, list(tensors(s, args.expert_type, rng)), rng)
            for path in Path(scratch).rglob("*"):
                sync(path)
            draft.rename(args.output)
    except OSError as error:
        sys.exit(f"cannot write {args.output}: {error.strerror or error}")


if __name__ == "__main__":
    main()
