"""Damage that no header shows ends a run with one line, and never with wrong text."""

import fcntl
import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import gguf
import pytest

MODELS = Path(__file__).parent / "fixtures" / "models"
FLOATS, BLOCKS = "qwen3_5_moe/model.gguf", "q4_k_m/model.gguf"
PIPE_BYTES = 4096

# Where a type's first weight, or its first block's scale, lies, and its bytes when NaN.
GGUF_NAN = {
    "F32": (0, struct.pack("<f", float("nan"))),
    "F16": (0, struct.pack("<e", float("nan"))),
    "BF16": (0, b"\xc0\x7f"),
    "Q4_K": (0, struct.pack("<e", float("nan"))),
    "Q6_K": (208, struct.pack("<e", float("nan"))),
}


def spoil(source, folder, name, damage=GGUF_NAN):
    """Copies a GGUF model with one NaN in a tensor, or in each expert of a stack."""
    model = Path(shutil.copy(source, folder))
    (tensor,) = (t for t in gguf.GGUFReader(source).tensors if t.name == name)
    skip, nan = damage[tensor.tensor_type.name]
    experts = int(tensor.shape[2]) if "_exps" in name else 1
    with model.open("r+b") as file:
        for start in range(0, tensor.n_bytes, tensor.n_bytes // experts):
            file.seek(tensor.data_offset + start + skip)
            file.write(nan)
    return model


@pytest.mark.parametrize(
    ("model", "tensor", "place"),
    [
        (FLOATS, "blk.0.attn_qkv.weight", "layer 0:"),
        (FLOATS, "blk.1.ssm_a", "layer 1:"),
        (FLOATS, "blk.1.ffn_gate_inp.weight", "layer 1:"),
        (FLOATS, "blk.2.ffn_gate_exps.weight", "layer 2:"),
        (FLOATS, "blk.2.ffn_gate_inp_shexp.weight", "layer 2:"),
        (FLOATS, "output.weight", "output head"),
        ("llama/model.gguf", "blk.0.attn_k.weight", "layer 0:"),
        ("llama/model.gguf", "blk.1.ffn_up.weight", "layer 1:"),
        (BLOCKS, "blk.0.ffn_gate_exps.weight", "layer 0:"),
        (BLOCKS, "blk.1.ffn_down_exps.weight", "layer 1:"),
    ],
)
def test_a_nan_weight_names_its_layer(headrace, isa, tmp_path, model, tensor, place):
    spoilt = spoil(MODELS / model, tmp_path, tensor)
    done = headrace("run", spoilt, "--raw", "-p", "in the", "-n", 4, "--isa", isa, status=1)
    assert done.stdout == "" and done.stderr.count("\n") == 1, done.stderr
    assert "NaN" in done.stderr and place in done.stderr


def test_an_overflow_is_not_normed_away(headrace, isa, tmp_path):
    huge = {"F32": (0, struct.pack("<f", 1e15))}
    spoilt = spoil(MODELS / "llama/model.gguf", tmp_path, "blk.0.ffn_norm.weight", huge)
    done = headrace("run", spoilt, "--raw", "-p", "in the", "-n", 4, "--isa", isa, status=1)
    assert done.stdout == "" and "infinity" in done.stderr


@pytest.mark.parametrize("reader", ["--reader auto", "--reader pread", "--reader pread --buffered"])
def test_a_file_cut_while_it_streams(headrace, command, make_model, tmp_path, reader):
    whole = make_model("--format", "gguf")
    model = Path(shutil.copy(whole, tmp_path))
    options = ["--ctx", str(8 * PIPE_BYTES), *reader.split()]
    plan = json.loads(headrace("inspect", model, "--json", *options).stdout)
    reply = ["--raw", "-p", "in the", "--seed", "1", "--ignore-eos"]
    words = [*command, "run", model, *reply, *options, "--mem", str(plan["least_budget_bytes"])]

    # The reply is longer than the pipe, so the run cannot end before the cut.
    source, sink = os.pipe()
    fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with (
        subprocess.Popen(words, stdout=sink, stderr=subprocess.PIPE, text=True) as process,
        os.fdopen(source, "rb", buffering=0) as pipe,
    ):
        os.close(sink)
        text = pipe.read(1)
        os.truncate(model, model.stat().st_size // 2 + 1)  # inside a sector
        text += pipe.readall()
        message = process.stderr.read()

    assert process.returncode == 1 and message.count("\n") == 1, message
    assert model.name in message and "cut while in use" in message
    printed = text.decode().removesuffix("\n").removesuffix("\ufffd")
    assert headrace("run", whole, *reply, "-n", len(text) + 8).stdout.startswith(printed)
