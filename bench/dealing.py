"""What the generators of all families share: a plan of tensors, a tokenizer, and their writing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np
import random_blocks as blocks
from numpy.typing import NDArray
from random_blocks import SPAN, STOCK_ROWS, Bytes

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGE = "e r"  # llama.cpp wants at least one
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


@dataclass(frozen=True)
class Matrix:
    """Dealt from a stock of blocks. Names lack their ".weight"."""

    gguf_name: str
    mlx_name: str
    shape: tuple[int, ...]
    gguf_type: str = "Q4_K"
    gain: float = 1  # the deviation, times the root of the input width
    mlx_bits: int = 4
    picks: NDArray[np.int64] | None = None  # rows of the stock; random if None


@dataclass(frozen=True)
class Small:
    """Stored as floats. Names are whole."""

    gguf_name: str
    mlx_name: str
    values: blocks.Floats


Tensor = Matrix | Small


def norm(gguf_name: str, mlx_name: str, size: int) -> Small:
    return Small(f"{gguf_name}.weight", f"{mlx_name}.weight", np.ones(size, np.float32))


def deal(matrix: Matrix, stock: Callable[[float], Bytes], rng: np.random.Generator) -> Bytes:
    """One row for each span of the matrix."""
    picks = matrix.picks
    if picks is None:
        picks = rng.integers(0, STOCK_ROWS, math.prod(matrix.shape) // SPAN)
    return stock(matrix.gain / matrix.shape[-1] ** 0.5).take(picks.ravel(), axis=0)


def plain_tokens(vocabulary: int) -> list[str]:
    """Bytes in byte-level BPE's spelling, the one merge, and then numbers."""
    spelling = gguf.vocab.bytes_to_unicode()
    first = [spelling[byte] for byte in range(256)] + [MERGE.replace(" ", "")]
    return first + [f"{spelling[32]}{i}" for i in range(len(first), vocabulary - len(CONTROLS))]


def describe_tokens(out: gguf.GGUFWriter, vocabulary: int, markers: tuple[str, ...] = ()) -> None:
    plain, controls = plain_tokens(vocabulary - len(markers)), [*markers, *CONTROLS]
    kinds = [gguf.TokenType.NORMAL] * len(plain) + [gguf.TokenType.CONTROL] * len(controls)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(plain + controls)
    out.add_token_types(kinds)
    out.add_token_merges([MERGE])
    out.add_bos_token_id(vocabulary - len(CONTROLS))
    out.add_eos_token_id(vocabulary - 1)
    out.add_add_bos_token(False)
    out.add_chat_template(TEMPLATE)


def write_tensors(out: gguf.GGUFWriter, plan: list[Tensor], rng: np.random.Generator) -> None:
    f32 = np.dtype(np.float32)
    for tensor in plan:
        if isinstance(tensor, Small):
            out.add_tensor_info(tensor.gguf_name, tensor.values.shape, f32, tensor.values.nbytes)
        else:
            kind = blocks.type_code(tensor.gguf_type)
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
            out.add_tensor_info(f"{tensor.gguf_name}.weight", tensor.shape, f32, size, kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    kinds = sorted({tensor.gguf_type for tensor in plan if isinstance(tensor, Matrix)})
    stocks = {kind: blocks.gguf_stock(kind, rng) for kind in kinds}
    for tensor in plan:
        if isinstance(tensor, Small):
            out.write_tensor_data(tensor.values)
        else:
            out.write_tensor_data(deal(tensor, stocks[tensor.gguf_type], rng))
    out.close()
