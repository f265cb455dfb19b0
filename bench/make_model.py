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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gemma_model
import gguf
import numpy as np
import random_blocks as blocks
from dealing import (
    CONTROLS,
    MERGE,
    TEMPLATE,
    Matrix,
    Small,
    Tensor,
    deal,
    describe_tokens,
    norm,
    plain_tokens,
    write_tensors,
)
from numpy.typing import NDArray
from random_blocks import SPAN, STOCK_ROWS

HEAD_SIZE, ROPE_SIZE, ROPE_BASE, ROPE_SECTIONS = 256, 64, 1e7, [11, 11, 10]
KEY_HEADS, DELTA_SIZE, CONV = 16, 128, 4
ATTENTION_EVERY, CONTEXT, EPSILON = 4, 262144, 1e-6
LIFETIMES = (1, 6, 20, 50, 120, 300, 1000, 100000)  # mean ids that a span of an embedding lasts
MLX_PREFIX = "language_model.model."


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    value_heads: int
    ffn: int
    experts: int = 0
    used: int = 0
    vocabulary: int = 248320


PRESETS = {
    "tiny": Shape(4, 512, 4, 2, 16, 256, experts=32, used=4, vocabulary=2048),
    "27b": Shape(64, 5120, 24, 4, 48, 17408),
    "35b": Shape(40, 2048, 16, 2, 32, 512, experts=256, used=8),
    "122b": Shape(48, 3072, 32, 2, 64, 1024, experts=256, used=8),
    "397b": Shape(60, 4096, 32, 2, 64, 1024, experts=512, used=10),
}
EVERY_PRESET: dict[str, Any] = PRESETS | gemma_model.PRESETS


def attention(s: Shape) -> Iterator[Tensor]:
    queries, keys = s.heads * HEAD_SIZE, s.kv_heads * HEAD_SIZE
    yield Matrix("attn_q", "self_attn.q_proj", (2 * queries, s.width))
    yield Matrix("attn_k", "self_attn.k_proj", (keys, s.width))
    yield Matrix("attn_v", "self_attn.v_proj", (keys, s.width), "Q6_K")
    yield Matrix("attn_output", "self_attn.o_proj", (s.width, queries), gain=0.5)
    yield norm("attn_q_norm", "self_attn.q_norm", HEAD_SIZE)
    yield norm("attn_k_norm", "self_attn.k_norm", HEAD_SIZE)


def delta_net(s: Shape, finer: str, rng: np.random.Generator) -> Iterator[Tensor]:
    values = s.value_heads * DELTA_SIZE
    channels = 2 * KEY_HEADS * DELTA_SIZE + values
    taps = rng.normal(0, 0.5, (channels, CONV)).astype(np.float32)
    yield Matrix("attn_qkv", "linear_attn.in_proj_qkv", (channels, s.width), finer)
    yield Matrix("attn_gate", "linear_attn.in_proj_z", (values, s.width))
    yield Matrix("ssm_alpha", "linear_attn.in_proj_a", (s.value_heads, s.width))
    yield Matrix("ssm_beta", "linear_attn.in_proj_b", (s.value_heads, s.width))
    yield Matrix("ssm_out", "linear_attn.out_proj", (s.width, values), gain=0.4)
    yield Small("ssm_conv1d.weight", "linear_attn.conv1d.weight", taps)
    yield Small("ssm_a", "linear_attn.A_log", np.full(s.value_heads, -0.25, np.float32))
    bias = rng.standard_normal(s.value_heads, np.float32)
    yield Small("ssm_dt.bias", "linear_attn.dt_bias", bias)
    yield norm("ssm_norm", "linear_attn.norm", DELTA_SIZE)


def feed_forward(s: Shape, finer: str, expert_type: str | None) -> Iterator[Tensor]:
    def three(
        suffix: str, module: str, stack: tuple[int, ...], kind: str | None, gain: float
    ) -> Iterator[Matrix]:
        for role in ("gate", "up"):
            names = f"ffn_{role}{suffix}", f"{module}.{role}_proj"
            yield Matrix(*names, (*stack, s.ffn, s.width), kind or "Q4_K")
        names = f"ffn_down{suffix}", f"{module}.down_proj"
        yield Matrix(*names, (*stack, s.width, s.ffn), kind or finer, gain)

    if not s.experts:
        yield from three("", "mlp", (), expert_type, 0.4)
        return
    yield Matrix("ffn_gate_inp", "mlp.gate", (s.experts, s.width), "F32", mlx_bits=8)
    yield from three("_exps", "mlp.switch_mlp", (s.experts,), expert_type, 1)
    yield Matrix("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (s.width,), "F32", mlx_bits=8)
    yield from three("_shexp", "mlp.shared_expert", (), None, 0.5)


def drifting_picks(s: Shape, rng: np.random.Generator) -> NDArray[np.int64]:
    """Rows of the stock for each token's embedding: mostly those of the token before."""
    lifetimes = np.resize(LIFETIMES, s.width // SPAN)
    eras = (rng.random((s.vocabulary, len(lifetimes))) * lifetimes < 1).cumsum(axis=0)
    return np.take_along_axis(rng.integers(0, STOCK_ROWS, eras.shape), eras - eras[0], axis=0)


def tensors(s: Shape, expert_type: str | None, rng: np.random.Generator) -> Iterator[Tensor]:
    table, picks = (s.vocabulary, s.width), drifting_picks(s, rng)
    yield Matrix("token_embd", f"{MLX_PREFIX}embed_tokens", table, "Q6_K", s.width**0.5, 4, picks)
    yield Matrix("output", "language_model.lm_head", table, "Q6_K", 2, 4, np.roll(picks, 1, axis=0))
    yield norm("output_norm", f"{MLX_PREFIX}norm", s.width)
    for i in range(s.layers):
        finer = "Q6_K" if i % 2 else "Q4_K"
        for tensor in (
            norm("attn_norm", "input_layernorm", s.width),
            *(delta_net(s, finer, rng) if (i + 1) % ATTENTION_EVERY else attention(s)),
            norm("post_attention_norm", "post_attention_layernorm", s.width),
            *feed_forward(s, finer, expert_type),
        ):
            mlx_name = f"{MLX_PREFIX}layers.{i}.{tensor.mlx_name}"
            yield replace(tensor, gguf_name=f"blk.{i}.{tensor.gguf_name}", mlx_name=mlx_name)


def describe_gguf(out: gguf.GGUFWriter, s: Shape) -> None:
    out.add_name("random weights")
    out.add_block_count(s.layers)
    out.add_context_length(CONTEXT)
    out.add_embedding_length(s.width)
    out.add_layer_norm_rms_eps(EPSILON)
    out.add_head_count(s.heads)
    out.add_head_count_kv(s.kv_heads)
    out.add_key_length(HEAD_SIZE)
    out.add_value_length(HEAD_SIZE)
    out.add_rope_dimension_count(ROPE_SIZE)
    out.add_rope_dimension_sections([*ROPE_SECTIONS, 0])
    out.add_rope_freq_base(ROPE_BASE)
    out.add_full_attention_interval(ATTENTION_EVERY)
    out.add_ssm_conv_kernel(CONV)
    out.add_ssm_state_size(DELTA_SIZE)
    out.add_ssm_group_count(KEY_HEADS)
    out.add_ssm_time_step_rank(s.value_heads)
    out.add_ssm_inner_size(s.value_heads * DELTA_SIZE)
    if s.experts:
        out.add_expert_count(s.experts)
        out.add_expert_used_count(s.used)
        out.add_expert_feed_forward_length(s.ffn)
        out.add_expert_shared_feed_forward_length(s.ffn)
    else:
        out.add_feed_forward_length(s.ffn)
    describe_tokens(out, s.vocabulary)


def write_gguf(path: Path, s: Shape, plan: list[Tensor], rng: np.random.Generator) -> None:
    out = gguf.GGUFWriter(path, "qwen35moe" if s.experts else "qwen35")
    describe_gguf(out, s)
    write_tensors(out, plan, rng)


def mlx_config(s: Shape, plan: list[Tensor]) -> dict[str, Any]:
    family = "qwen3_5_moe" if s.experts else "qwen3_5"
    rope = {"rope_type": "default", "rope_theta": ROPE_BASE, "mrope_section": ROPE_SECTIONS}
    text = {
        "model_type": f"{family}_text",
        "num_hidden_layers": s.layers,
        "max_position_embeddings": CONTEXT,
        "hidden_size": s.width,
        "vocab_size": s.vocabulary,
        "eos_token_id": s.vocabulary - 1,
        "rms_norm_eps": EPSILON,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "head_dim": HEAD_SIZE,
        "rope_parameters": rope | {"partial_rotary_factor": ROPE_SIZE / HEAD_SIZE},
        "full_attention_interval": ATTENTION_EVERY,
        "linear_conv_kernel_dim": CONV,
        "linear_key_head_dim": DELTA_SIZE,
        "linear_value_head_dim": DELTA_SIZE,
        "linear_num_key_heads": KEY_HEADS,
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
    if args.output.exists():
        parser.error(f"{args.output} exists: remove it, or choose another name")
    return args


def main() -> None:
    args = parse_arguments()
    s = EVERY_PRESET[args.preset]
    s = replace(s, layers=args.layers or s.layers, experts=args.experts or s.experts)
    rng = np.random.default_rng(args.seed)
    write = write_gguf if args.format == "gguf" else write_mlx
    try:
        with tempfile.TemporaryDirectory(dir=args.output.parent) as scratch:
            draft = Path(scratch, "model")
            if args.preset in gemma_model.PRESETS:
                gemma_model.write(draft, s, args.expert_type, rng)
            else:
                write(draft, s, list(tensors(s, args.expert_type, rng)), rng)
            for path in Path(scratch).rglob("*"):
                sync(path)
            draft.rename(args.output)
    except OSError as error:
        sys.exit(f"cannot write {args.output}: {error.strerror or error}")


if __name__ == "__main__":
    main()
