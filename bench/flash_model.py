"""Qwen3.8-Flash-Next for make_model.py: Q2_0 experts, Q8_0 hyper-connections, the rest as Q4_K_M.

The IQ4_NL n-gram table is a twentieth of its real length, 1.4 GB for 29. That is still far more
than its cache holds, so a token reads as many rows from disk.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import qwen_parts as qwen
from dealing import CONTROLS, Matrix, Small, Tensor, norm, write_tensors
from qwen_parts import Shape
from random_blocks import SPAN

STREAMS, RANK = 4, 320
INDEX_HEADS, INDEX_SIZE, BUDGET, BLOCK = 4, 128, 2048, 4
NGRAM_LAYER, NGRAM_HEADS, ROW, ROWS_A_TOKEN = 1, 16, 160, 4  # a head has 80 in the real table
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]

PRESETS = {
    "flash-512": Shape(48, 2560, 24, 2, 48, 640, experts=512, used=10),
    "flash-256": Shape(48, 2560, 24, 2, 48, 640, experts=256, used=10),
    "flash-tiny": Shape(4, 256, 4, 2, 16, 256, experts=56, used=4, vocabulary=2048),
}


def head_sizes(s: Shape) -> list[int]:
    numbers = itertools.count(ROWS_A_TOKEN * s.vocabulary)
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, NGRAM_HEADS))


def connection(s: Shape, stem: str, injects: bool = True) -> Iterator[Tensor]:
    wide = STREAMS * s.width
    yield norm(f"{stem}_norm", "", wide)
    yield Matrix(f"{stem}_down", "", (RANK, wide), "Q8_0")
    yield Matrix(f"{stem}_up", "", (wide, RANK), "Q8_0")
    if injects:
        yield Matrix(f"{stem}_inject", "", (STREAMS, wide), "F32")


def indexer(s: Shape) -> Iterator[Tensor]:
    for role, heads in ("q", INDEX_HEADS), ("k", 1):
        yield Matrix(f"indexer.{role}_proj", "", (heads * INDEX_SIZE, s.width), "Q8_0")
        yield norm(f"indexer.{role}_norm", "", INDEX_SIZE)


def ngrams(s: Shape, rng: np.random.Generator) -> Iterator[Tensor]:
    wide = STREAMS * s.width
    yield Matrix("ple_key", "", (wide, NGRAM_HEADS * ROW))
    yield Matrix("ple_value", "", (s.width, NGRAM_HEADS * ROW), gain=0.3)
    yield from (norm(f"ple_norm_{role}", "", wide) for role in ("key", "query", "conv"))
    yield Small("ple_conv1d.weight", "", rng.normal(0, 0.1, (wide, qwen.CONV)).astype(np.float32))


def layer(s: Shape, i: int, expert_type: str, rng: np.random.Generator) -> Iterator[Tensor]:
    finer = "Q6_K" if i % 2 else "Q4_K"
    if i == NGRAM_LAYER:
        yield from ngrams(s, rng)
    yield from connection(s, "hc_attn")
    if (i + 1) % qwen.ATTENTION_EVERY:
        yield from qwen.delta_net(s, finer, rng)
    else:
        yield from (*qwen.attention(s), *indexer(s))
    yield from connection(s, "hc_ffn")
    for tensor in qwen.feed_forward(s, finer, expert_type):
        if isinstance(tensor, Matrix) and tensor.shape[-1] % SPAN:  # too short for the K types
            routed = tensor.gguf_name.endswith("_exps")
            small = "Q2_0" if expert_type == "Q2_0" else "IQ4_NL"
            tensor = replace(tensor, gguf_type=small if routed else "Q8_0")
        yield tensor


def tensors(s: Shape, expert_type: str, rng: np.random.Generator) -> Iterator[Tensor]:
    table, picks = (s.vocabulary, s.width), qwen.drifting_picks(s, rng)
    yield Matrix("token_embd", "", table, "Q6_K", s.width**0.5, picks=picks)
    yield Matrix("output", "", table, "Q6_K", 2, picks=np.roll(picks, 1, axis=0))
    yield from connection(s, "output_hc", injects=False)
    for i in range(s.layers):
        for tensor in layer(s, i, expert_type, rng):
            yield replace(tensor, gguf_name=f"blk.{i}.{tensor.gguf_name}")
    if s.layers > NGRAM_LAYER:
        rows = math.ceil(sum(head_sizes(s)) / 128) * 128
        yield Matrix("per_layer_token_embd", "", (rows, ROW), "IQ4_NL", ROW**0.5)


def describe_ngrams(out: gguf.GGUFWriter, s: Shape) -> None:
    sizes = head_sizes(s)
    out.add_array("qwen4exp.ple.layers", [NGRAM_LAYER])
    out.add_uint32("qwen4exp.ple.ngram_size", len(MULTIPLIERS))
    out.add_uint32("qwen4exp.ple.heads_per_ngram", NGRAM_HEADS // (len(MULTIPLIERS) - 1))
    out.add_uint32("qwen4exp.ple.conv_kernel", qwen.CONV)
    out.add_uint32("qwen4exp.ple.eos_token_id", s.vocabulary - len(CONTROLS))
    out.add_embedding_length_per_layer_input(ROW)
    kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
    out.add_key_value("qwen4exp.ple.layer_multipliers", MULTIPLIERS, *kinds)
    out.add_key_value("qwen4exp.ple.head_vocab_sizes", sizes, *kinds)
    out.add_key_value("qwen4exp.ple.head_offsets", [0, *itertools.accumulate(sizes[:-1])], *kinds)


def write(path: Path, s: Shape, expert_type: str | None, rng: np.random.Generator) -> None:
    out = gguf.GGUFWriter(path, "qwen4exp")
    qwen.describe_gguf(out, s)
    out.add_uint32("qwen4exp.hyper_connection.count", STREAMS)
    out.add_uint32("qwen4exp.hyper_connection.low_rank", RANK)
    out.add_indexer_head_count(INDEX_HEADS)
    out.add_indexer_key_length(INDEX_SIZE)
    out.add_indexer_top_k(BUDGET)
    blocks = [0 if (i + 1) % qwen.ATTENTION_EVERY else BLOCK for i in range(s.layers)]
    out.add_array("qwen4exp.attention.compress_ratios", blocks)
    if s.layers > NGRAM_LAYER:
        describe_ngrams(out, s)
    write_tensors(out, list(tensors(s, expert_type or "Q2_0", rng)), rng)
