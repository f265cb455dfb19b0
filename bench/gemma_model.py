"""Gemma 4 for make_model.py, with the types that llama-quantize gives a Q4_K_M file.

The head is the embedding, so greedy decoding does not count up but soon repeats itself. That costs
a resident model nothing; a streamed one's hit rate means nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from dealing import Matrix, Small, Tensor, describe_tokens, write_tensors
from random_blocks import SPAN

SLIDING_HEAD, GLOBAL_HEAD, TURNING_PAIRS = 256, 512, 64
GLOBAL_EVERY, CONTEXT, EPSILON, LOGIT_CAP = 6, 131072, 1e-6, 30.0
MARKERS = "<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>"
FOR_ODD_WIDTHS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    sliding_kv_heads: int
    global_kv_heads: int
    ffn: int
    window: int
    owners: int = 1000  # layers that have keys and values of their own
    layer_input: int = 0
    experts: int = 0
    used: int = 0
    expert_ffn: int = 0
    vocabulary: int = 262144

    def slides(self, layer: int) -> bool:
        return (layer + 1) % GLOBAL_EVERY != 0 and layer + 1 < self.layers

    def kv_heads(self, layer: int) -> int:
        return self.sliding_kv_heads if self.slides(layer) else self.global_kv_heads


PRESETS = {
    "gemma-e4b": Shape(42, 2560, 8, 2, 2, 10240, 512, owners=24, layer_input=256),
    "gemma-26b": Shape(30, 2816, 16, 8, 2, 2112, 1024, experts=128, used=8, expert_ffn=704),
    "gemma-tiny": Shape(
        8, 256, 2, 1, 1, 256, 16, 6, 256, experts=32, used=4, expert_ffn=256, vocabulary=2048
    ),
}


def matrix(name: str, shape: tuple[int, ...], kind: str = "Q4_K") -> Matrix:
    return Matrix(name, "", shape, FOR_ODD_WIDTHS.get(kind, kind) if shape[-1] % SPAN else kind)


def constant(name: str, size: int, value: float = 1) -> Small:
    return Small(name, "", np.full(size, value, np.float32))


def norms(size: int, *names: str) -> Iterator[Tensor]:
    return (constant(f"{name}.weight", size) for name in names)


def attention(s: Shape, layer: int, finer: str) -> Iterator[Tensor]:
    head = SLIDING_HEAD if s.slides(layer) else GLOBAL_HEAD
    yield from norms(s.width, "attn_norm", "post_attention_norm")
    yield matrix("attn_q", (s.heads * head, s.width))
    yield constant("attn_q_norm.weight", head, head**-0.5)  # the scores have no other scale
    yield matrix("attn_output", (s.width, s.heads * head))
    if layer >= s.owners:
        return
    yield matrix("attn_k", (s.kv_heads(layer) * head, s.width))
    yield from norms(head, "attn_k_norm")
    if s.slides(layer) or not s.experts:
        yield matrix("attn_v", (s.kv_heads(layer) * head, s.width), finer)


def feed_forward(s: Shape, finer: str, expert_type: str | None) -> Iterator[Tensor]:
    dense_type = None if s.experts else expert_type
    yield from norms(s.width, "ffn_norm", "post_ffw_norm")
    yield matrix("ffn_gate", (s.ffn, s.width), dense_type or "Q4_K")
    yield matrix("ffn_up", (s.ffn, s.width), dense_type or "Q4_K")
    yield matrix("ffn_down", (s.width, s.ffn), dense_type or finer)
    yield constant("layer_output_scale.weight", 1)
    if s.layer_input:
        yield matrix("inp_gate", (s.layer_input, s.width))
        yield matrix("proj", (s.width, s.layer_input))
        yield from norms(s.width, "post_norm")
    if s.experts:
        yield from norms(s.width, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        yield matrix("ffn_gate_inp", (s.experts, s.width), "F32")
        yield constant("ffn_gate_inp.scale", s.width, s.width**0.5)
        fused, down = (s.experts, 2 * s.expert_ffn, s.width), (s.experts, s.width, s.expert_ffn)
        yield matrix("ffn_gate_up_exps", fused, expert_type or "Q4_K")
        yield matrix("ffn_down_exps", down, finer)
        yield constant("ffn_down_exps.scale", s.experts)


def tensors(s: Shape, expert_type: str | None) -> Iterator[Tensor]:
    divisors = np.where(np.arange(GLOBAL_HEAD // 2) < TURNING_PAIRS, 1, 1e30)
    yield Small("rope_freqs.weight", "", divisors.astype(np.float32))
    yield matrix("token_embd", (s.vocabulary, s.width), "Q6_K")
    yield from norms(s.width, "output_norm")
    if s.layer_input:
        yield matrix("per_layer_token_embd", (s.vocabulary, s.layers * s.layer_input), "Q6_K")
        yield matrix("per_layer_model_proj", (s.layers * s.layer_input, s.width), "BF16")
        yield from norms(s.layer_input, "per_layer_proj_norm")
    for i in range(s.layers):
        finer = "Q6_K" if i % 2 else "Q4_K"
        for tensor in (*attention(s, i, finer), *feed_forward(s, finer, expert_type)):
            yield replace(tensor, gguf_name=f"blk.{i}.{tensor.gguf_name}")


def write(path: Path, s: Shape, expert_type: str | None, rng: np.random.Generator) -> None:
    out = gguf.GGUFWriter(path, "gemma4")
    out.add_name("random weights")
    out.add_block_count(s.layers)
    out.add_context_length(CONTEXT)
    out.add_embedding_length(s.width)
    out.add_embedding_length_per_layer_input(s.layer_input)
    out.add_feed_forward_length(s.ffn)
    out.add_layer_norm_rms_eps(EPSILON)
    out.add_final_logit_softcapping(LOGIT_CAP)
    out.add_head_count(s.heads)
    out.add_head_count_kv([s.kv_heads(i) for i in range(s.layers)])
    out.add_sliding_window(s.window)
    out.add_sliding_window_pattern([s.slides(i) for i in range(s.layers)])
    out.add_shared_kv_layers(max(s.layers - s.owners, 0))
    for suffix, head, base in ("", GLOBAL_HEAD, 1e6), ("_swa", SLIDING_HEAD, 1e4):
        out.add_uint32(f"gemma4.attention.key_length{suffix}", head)
        out.add_uint32(f"gemma4.attention.value_length{suffix}", head)
        out.add_uint32(f"gemma4.rope.dimension_count{suffix}", head)
        out.add_float32(f"gemma4.rope.freq_base{suffix}", base)
    if s.experts:
        out.add_expert_count(s.experts)
        out.add_expert_used_count(s.used)
        out.add_expert_feed_forward_length(s.expert_ffn)
    describe_tokens(out, s.vocabulary, MARKERS)
    write_tensors(out, list(tensors(s, expert_type)), rng)
