"""Gemma 4's towers for make_model.py: an mmproj file with the types that its converter gives."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from dealing import Matrix, Small, Tensor, write_tensors
from gemma_model import EPSILON, constant, norms

PATCH, POSITIONS, BOUND = 16, 10240, 6.0
MEL_BINS, CHANNELS, TAPS, AUDIO_OUTPUT = 128, (128, 32), 5, 1536


@dataclass(frozen=True)
class Tower:
    layers: int
    width: int
    heads: int
    ffn: int
    clipped: bool = True


PRESETS = {
    "gemma-e4b": {"vision": Tower(16, 768, 12, 3072), "audio": Tower(12, 1024, 8, 4096)},
    "gemma-26b": {"vision": Tower(27, 1152, 16, 4304, clipped=False)},
}


def drawn(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Small:
    deviation = np.float32(np.prod(shape[1:]) ** -0.5)
    return Small(f"{name}.weight", "", rng.standard_normal(shape, np.float32) * deviation)


def linears(t: Tower, kind: str, shape: tuple[int, int], *names: str) -> Iterator[Tensor]:
    for name in names:
        yield Matrix(name, "", shape, "F16" if kind == "Q8_0" and shape[1] % 32 else kind)
        for side in ("input", "output") if t.clipped else ():
            yield constant(f"{name}.{side}_min", 1, -BOUND)
            yield constant(f"{name}.{side}_max", 1, BOUND)


def vision_layer(t: Tower, kind: str) -> Iterator[Tensor]:
    head = t.width // t.heads
    yield from norms(t.width, "ln1", "attn_post_norm", "ln2", "ffn_post_norm")
    yield from linears(t, kind, (t.width, t.width), "attn_q", "attn_k", "attn_v", "attn_out")
    yield constant("attn_q_norm.weight", head, head**-0.5)  # the scores have no other scale
    yield from norms(head, "attn_k_norm")
    yield from linears(t, kind, (t.ffn, t.width), "ffn_gate", "ffn_up")
    yield from linears(t, kind, (t.width, t.ffn), "ffn_down")


def audio_layer(t: Tower, kind: str, rng: np.random.Generator) -> Iterator[Tensor]:
    square = t.width, t.width
    for end in "", "_1":
        yield from norms(t.width, f"ffn_norm{end}", f"ffn_post_norm{end}")
        yield from linears(t, kind, (t.ffn, t.width), f"ffn_up{end}")
        yield from linears(t, kind, (t.width, t.ffn), f"ffn_down{end}")
    yield from norms(t.width, "attn_pre_norm", "attn_post_norm", "conv_norm", "norm_conv", "ln2")
    yield from linears(t, kind, square, "attn_q", "attn_k", "attn_v", "attn_out", "conv_pw2")
    yield from linears(t, kind, (2 * t.width, t.width), "conv_pw1")
    yield Matrix("attn_k_rel", "", square, kind)
    yield constant("per_dim_scale.weight", t.width // t.heads, 0.7)
    yield drawn("conv_dw", (t.width, TAPS), rng)


def within(prefix: str, tensors: Iterator[Tensor]) -> Iterator[Tensor]:
    return (replace(tensor, gguf_name=prefix + tensor.gguf_name) for tensor in tensors)


def vision(t: Tower, text_width: int, kind: str, rng: np.random.Generator) -> Iterator[Tensor]:
    yield drawn("v.patch_embd", (t.width, 3, PATCH, PATCH), rng)
    yield drawn("v.position_embd", (2, POSITIONS, t.width), rng)
    for i in range(t.layers):
        yield from within(f"v.blk.{i}.", vision_layer(t, kind))
    if not t.clipped:
        yield from (constant("v.std_bias", t.width, 0), constant("v.std_scale", t.width))
    yield Matrix("mm.input_projection", "", (text_width, t.width), kind)


def audio(t: Tower, text_width: int, kind: str, rng: np.random.Generator) -> Iterator[Tensor]:
    for i, channels in enumerate(CHANNELS):
        yield drawn(f"a.conv1d.{i}", (channels, CHANNELS[0] if i else 1, 3, 3), rng)
        yield from norms(channels, f"a.conv1d.{i}.norm")
    yield drawn("a.input_projection", (t.width, MEL_BINS // 4 * CHANNELS[1]), rng)
    for i in range(t.layers):
        yield from within(f"a.blk.{i}.", audio_layer(t, kind, rng))
    yield Matrix("a.pre_encode.out", "", (AUDIO_OUTPUT, t.width), kind)
    yield constant("a.pre_encode.out.bias", AUDIO_OUTPUT, 0)
    yield Matrix("mm.a.input_projection", "", (text_width, AUDIO_OUTPUT), kind)


def describe(out: gguf.GGUFWriter, sense: str, t: Tower, text_width: int) -> None:
    out.add_bool(f"clip.has_{sense}_encoder", True)
    out.add_string(f"clip.{sense}.projector_type", f"gemma4{sense[0]}")
    out.add_float32(f"clip.{sense}.attention.layer_norm_epsilon", EPSILON)
    counts = {"projection_dim": text_width, "embedding_length": t.width, "block_count": t.layers}
    counts |= {"feed_forward_length": t.ffn, "attention.head_count": t.heads}
    for key, count in counts.items():
        out.add_uint32(f"clip.{sense}.{key}", count)


def write(
    path: Path, towers: dict[str, Tower], text_width: int, kind: str, rng: np.random.Generator
) -> None:
    out = gguf.GGUFWriter(path, "clip")
    out.add_name("random weights")
    out.add_vision_image_size(224)
    out.add_vision_patch_size(PATCH)
    out.add_vision_image_mean([0.0] * 3)
    out.add_vision_image_std([1.0] * 3)
    out.add_audio_num_mel_bins(MEL_BINS)
    plan: list[Tensor] = []
    for sense, tower in towers.items():
        describe(out, sense, tower, text_width)
        plan += (vision if sense == "vision" else audio)(tower, text_width, kind, rng)
    write_tensors(out, plan, rng)
