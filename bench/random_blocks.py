"""Stocks of random quantised blocks, from which a model is dealt without quantising anything."""

from collections.abc import Callable
from typing import cast

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

SPAN = 256  # values in a row of a stock: one K block, or several small ones
STOCK_ROWS = 1 << 13
MLX_GROUP = 64
FLOAT_TYPES = ("F32", "F16", "BF16")

# Where a block keeps its float16 scale and, if it has one, its minimum.
FIELDS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"), (0, None)),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "Q2_0"), (0, None)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108, None),
    "Q6_K": (208, None),
}
GGUF_TYPES = sorted([*FIELDS, "IQ1_M", "MXFP4", *FLOAT_TYPES])

Q2_0 = cast(gguf.GGMLQuantizationType, 42)  # newer than the gguf package
gguf.GGML_QUANT_SIZES.setdefault(Q2_0, (64, 18))


def type_code(kind: str) -> gguf.GGMLQuantizationType:
    return Q2_0 if kind == "Q2_0" else gguf.GGMLQuantizationType[kind]


def float_bytes(values: Floats, kind: str) -> Bytes:
    return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)


def set_factors(blocks: Bytes, kind: str, scale: Floats, minimum: Floats) -> None:
    if kind == "MXFP4":  # a bare exponent
        blocks[:, 0] = np.log2(abs(scale)).round() + 127
        return
    halves, bits = blocks.view(np.uint16), scale.astype(np.float16).view(np.uint16)
    if kind == "IQ1_M":  # spread over the top nibbles of the last four words
        for nibble in range(4):
            halves[:, nibble - 4] = halves[:, nibble - 4] & 0xFFF | (bits >> 4 * nibble) << 12
    else:
        scale_at, minimum_at = FIELDS[kind]
        halves[:, scale_at // 2] = bits
        if minimum_at is not None:
            halves[:, minimum_at // 2] = minimum.astype(np.float16).view(np.uint16)


def gguf_stock(kind: str, rng: np.random.Generator) -> Callable[[float], Bytes]:
    """Draws random codes once. The result scales them to a deviation, around a mean of zero."""
    if kind in FLOAT_TYPES:
        normal = rng.standard_normal((STOCK_ROWS, SPAN), np.float32)
        return lambda deviation: float_bytes(normal * np.float32(deviation), kind)
    code = type_code(kind)
    values, size = gguf.GGML_QUANT_SIZES[code]
    blocks = rng.integers(0, 256, (STOCK_ROWS * SPAN // values, size), np.uint8)
    one = np.ones(len(blocks), np.float32)

    def decoded(scale: Floats, minimum: Floats) -> Floats:
        set_factors(blocks, kind, scale, minimum)
        if kind == "Q2_0":
            codes = blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3
            return np.asarray((codes - 1) * scale[:, None, None], np.float32)
        return gguf.dequantize(blocks, code)

    if kind in FIELDS and FIELDS[kind][1] is not None:
        scale = one
        minimum = -decoded(one, 0 * one).mean() / decoded(0 * one, one).mean() * one
    else:  # without a minimum, signs cancel any lean of the codes
        scale = rng.choice(np.array([-1, 1], np.float32), len(blocks))
        minimum = 0 * one
    unit = decoded(scale, minimum).std()

    def scaled(deviation: float) -> Bytes:
        set_factors(blocks, kind, scale * (deviation / unit), minimum * (deviation / unit))
        return blocks.reshape(STOCK_ROWS, -1).copy()

    return scaled


def mlx_stock(bits: int, rng: np.random.Generator) -> Callable[[float], Bytes]:
    """As gguf_stock. A row holds its codes, then its BF16 scales, then as many biases."""
    codes = rng.integers(0, 256, (STOCK_ROWS, SPAN * bits // 8), np.uint8)
    signs = rng.choice(np.array([-1, 1], np.float32), (STOCK_ROWS, SPAN // MLX_GROUP))

    def scaled(deviation: float) -> Bytes:
        scales = signs * np.float32(deviation / np.arange(2**bits).std())
        biases = scales * np.float32((1 - 2**bits) / 2)
        return np.hstack([codes, float_bytes(scales, "BF16"), float_bytes(biases, "BF16")])

    return scaled
