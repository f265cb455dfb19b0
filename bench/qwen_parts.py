"""The blocks and the metadata that Qwen3.5 and Flash-Next have in common."""

from collections.abc import Iterator
from dataclasses import dataclass

import gguf
import numpy as np
from dealing import Matrix, Small, Tensor, describe_tokens, norm
from numpy.typing import NDArray
from random_blocks import SPAN, STOCK_ROWS

HEAD_SIZE, ROPE_SIZE, ROPE_BASE, ROPE_SECTIONS = 256, 64, 1e7, [11, 11, 10]
KEY_HEADS, DELTA_SIZE, CONV = 16, 128, 4
ATTENTION_EVERY, CONTEXT, EPSILON = 4, 262144, 1e-6
LIFETIMES = (1, 6, 20, 50, 120, 300, 1000, 100000)  # mean ids that a span of an embedding lasts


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
    mtp: bool = False  # one more layer, that drafts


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


def mtp_stages(s: Shape) -> Iterator[Tensor]:
    yield Matrix("nextn.eh_proj", "", (s.width, 2 * s.width), "Q8_0")
    for name in "enorm", "hnorm", "shared_head_norm":
        yield norm(f"nextn.{name}", "", s.width)


def drifting_picks(s: Shape, rng: np.random.Generator) -> NDArray[np.int64]:
    """Rows of the stock for each token's embedding: mostly those of the token before."""
    lifetimes = np.resize(LIFETIMES, s.width // SPAN)
    eras = (rng.random((s.vocabulary, len(lifetimes))) * lifetimes < 1).cumsum(axis=0)
    return np.take_along_axis(rng.integers(0, STOCK_ROWS, eras.shape), eras - eras[0], axis=0)


def describe_gguf(out: gguf.GGUFWriter, s: Shape) -> None:
    out.add_name("random weights")
    out.add_block_count(s.layers + s.mtp)
    if s.mtp:
        out.add_nextn_predict_layers(1)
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
