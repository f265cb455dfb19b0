"""A bad model file gives one line that names the cause, and a file saved another way still runs."""

import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

MODELS = Path(__file__).parent / "fixtures" / "models"
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00ff\nsize 197920\n"


@pytest.fixture
def copy(tmp_path):
    def copied(name):
        source, target = MODELS / name, tmp_path / Path(name).name
        return Path((shutil.copytree if source.is_dir() else shutil.copy)(source, target))

    return copied


@pytest.fixture(params=[["inspect"], ["run", "-p", "in the", "-n", 1]], ids=lambda words: words[0])
def refused(request, headrace):
    def check(model, *causes):
        verb, *options = request.param
        done = headrace(verb, model, *options, status=1)
        assert done.stdout == "" and done.stderr.count("\n") == 1, done.stderr
        message = done.stderr.replace(str(model.parent), "")  # it holds the test's own name
        for cause in (model.name, *causes):
            assert cause in message

    return check


@pytest.fixture
def logits(headrace, tmp_path):
    def of(model):
        tokens, out = tmp_path / "ids.txt", tmp_path / "logits.npy"
        tokens.write_text("5 200 31 7 118 64\n")
        headrace("eval", model, "--tokens", tokens, "--logits-out", out)
        return out.read_bytes()

    return of


def patch(path, after, skip, form, value):
    """Overwrites the field that lies `skip` bytes behind the first occurrence of `after`."""
    data = bytearray(path.read_bytes())
    struct.pack_into(form, data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_a_missing_model(refused, tmp_path):
    refused(tmp_path / "absent.gguf", "No such file")
    refused(tmp_path, "holds no .safetensors or .gguf")


@pytest.mark.parametrize("name", ["llama/model.gguf", "llama/hf"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "cut short"),
        (lambda data: data[:1000], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: bytes(len(data)), "again"),
        (lambda data: LFS_POINTER, "git lfs pull"),
        (lambda data: b"\n<!DOCTYPE html>\n<html>", "HTML page"),
    ],
)
def test_a_failed_download(refused, copy, name, spoil, cause):
    model = copy(name)
    file = model / "model.safetensors" if model.is_dir() else model
    file.write_bytes(spoil(file.read_bytes()))
    refused(model, file.name, cause)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "a pipe"),
        (os.mkdir, "a directory"),
        (lambda path: path.symlink_to("gone"), "No such file"),
    ],
)
def test_something_else_in_place_of_a_file(refused, copy, name, make, cause):
    model = copy("llama/hf")
    (model / name).unlink()
    make(model / name)
    refused(model, name, cause)


def test_the_wrong_path_of_a_model(refused, copy):
    model = copy("llama/hf")
    refused(model / "model.safetensors", "give the folder")
    (model / "config.json").unlink()
    refused(model, "no config.json")
    (model / "model.safetensors").unlink()
    (model / "pytorch_model.bin").write_bytes(b"PK\3\4" + bytes(60))
    refused(model, "pytorch_model.bin", "safetensors or GGUF")
    refused(model / "pytorch_model.bin", "PyTorch")
    for name in ("a.gguf", "b.gguf"):
        shutil.copy(MODELS / "llama/model.gguf", model / name)
    refused(model, "several GGUF models")


def test_gguf_shards_out_of_place(refused, copy):
    model = copy("qwen3_moe")
    second = (model / "model-00002-of-00003.gguf").rename(model.parent / "renamed.gguf")
    refused(second, "is shard 2 of 3")
    refused(model, "model-00002-of-00003.gguf", "shard 2 of 3 is missing")
    shutil.copy(model / "model-00003-of-00003.gguf", model / "model-00002-of-00003.gguf")
    refused(model, "is shard 3 of 3")


def test_a_missing_safetensors_shard(refused, copy):
    model = copy("qwen3_5_moe/hf")
    (model / "model-00002-of-00002.safetensors").unlink()
    refused(model, "model-00002-of-00002.safetensors is missing")
    (model / INDEX).unlink()
    refused(model, "holds 1 of 2")


@pytest.mark.parametrize("name", ["../other.safetensors", "/other.safetensors", 7])
def test_an_index_that_leaves_the_folder(refused, copy, name):
    model = copy("qwen3_5_moe/hf")
    edit_json(model / INDEX, lambda index: index["weight_map"].update(extra=name))
    refused(model, INDEX, "inside the model's folder")


@pytest.mark.parametrize(
    ("after", "skip", "form", "value", "cause"),
    [
        (b"GGUF", 0, "<I", 1, "version 1"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 2**60, "tensors"),
        (b"GGUF", 12, "<Q", 2**60, "keys"),
        (b"GGUF", 20, "<Q", 2**64 - 1, "limit"),
        (b"tokenizer.ggml.tokens", 8, "<Q", 2**40, "limit"),
        (b"general.architecture", 12, "5s", b"mamba", 'unknown architecture "mamba"'),
        (b"general.architecture", 12, "5s", b"a\n\x1b[H", "unknown architecture"),
        (b"llama.block_count", 4, "<I", 2**31, "llama.block_count is 2147483648"),
        (b"llama.block_count", 4, "<I", 3, "lacks the tensor blk.2."),
        (b"llama.block_count", 4, "<I", 1, "has the tensor blk.1."),
        (b"llama.attention.head_count", 4, "<I", 0, "head_count is 0"),
        (b"llama.attention.head_count_kv", 4, "<I", 3, "8 heads cannot share 3"),
        (b"llama.feed_forward_length", 4, "<I", 128, "the metadata implies"),
        (b"layer_norm_rms_epsilon", 4, "<f", float("nan"), "epsilon is not a number"),
        (b"blk.1.ffn_up.weight", 4, "<Q", 32, "blk.1.ffn_up.weight has shape [96, 32]"),
        (b"blk.1.ffn_up.weight", 20, "<I", 64, "blk.1.ffn_up.weight has the unknown type 64"),
        (b"blk.1.ffn_up.weight", 20, "<I", 12, "Q4_K cannot hold"),
        (b"blk.1.ffn_up.weight", 24, "<Q", 0, "overlaps"),
        (b"blk.1.ffn_up.weight", 24, "<Q", 2**64 - 32, "overlaps"),
    ],
)
def test_a_corrupt_gguf_field(refused, copy, after, skip, form, value, cause):
    model = copy("llama/model.gguf")
    patch(model, after, skip, form, value)
    refused(model, cause)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama/hf", {"model_type": "mamba"}, 'unknown architecture "mamba"'),
        ("llama/hf", {"model_type": None}, "model_type"),
        ("llama/hf", {"hidden_size": None}, "hidden_size is missing"),
        ("llama/hf", {"rms_norm_eps": None}, "rms_norm_eps is missing"),
        ("llama/hf", {"hidden_size": "64"}, "hidden_size is not a number"),
        ("llama/hf", {"hidden_size": 32}, "[271, 64], but config.json implies [271, 32]"),
        ("llama/hf", {"vocab_size": 10**30}, "vocab_size is 1e+30"),
        ("llama/hf", {"rope_theta": float("inf")}, "rope_theta"),
        ("llama/hf", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("llama/hf", {"attention_bias": True}, "attention_bias"),
        ("llama/hf", {"hidden_act": "gelu"}, "gelu"),
        ("llama/hf", {"num_local_experts": 8}, "with experts"),
        ("llama/hf", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama/hf", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("qwen3/hf", {"model_type": "llama"}, "k_norm"),
        ("qwen3/hf", {"use_sliding_window": True}, "sliding-window"),
        ("qwen3/hf", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding"),
        ("qwen3_moe/hf", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe/hf", {"num_experts_per_tok": 8}, "from 1 to 7"),
        ("qwen3_moe/hf", {"num_experts": 6}, "[7, 64], but config.json implies [6, 64]"),
        ("mlx_granitemoe/mlx", {"hidden_size": 128}, "config.json implies"),
        ("mlx_granitemoe/mlx", {"intermediate_size": 32}, "switch_mlp"),
    ],
)
def test_a_bad_or_unsupported_setting(refused, copy, name, changes, cause):
    model = copy(name)
    edit_json(model / "config.json", lambda config: config.update(changes))
    refused(model, cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("q_proj.bias", np.zeros(60, np.float32), "not supported"),
        ("q_proj.weight", np.zeros((42, 60), np.float32), "[42, 60]"),
        ("q_proj.weight", np.zeros((60, 42), np.int8), "of type I8"),
        ("q_proj.weight", np.zeros((60, 42), np.uint32), "has no scales"),
    ],
)
def test_a_bad_or_unsupported_tensor(refused, copy, name, tensor, cause):
    model, name = copy("llama3/hf"), f"model.layers.1.self_attn.{name}"
    edit_tensors(model, lambda tensors: tensors.update({name: tensor}))
    refused(model, name, cause)


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text), separators=(",", ":"), sort_keys=True),
        lambda text: "\n\n" + json.dumps(json.loads(text), indent="\t", separators=(" ,", " : ")),
    ],
    ids=["bom", "crlf", "compact", "spaced"],
)
def test_json_saved_another_way(logits, copy, respell):
    model = copy("qwen3_5_moe/hf")
    for file in model.glob("*.json"):
        file.write_bytes(respell(file.read_text(encoding="utf-8")).encode())
    assert logits(model) == logits(MODELS / "qwen3_5_moe/hf")


def test_what_python_writes_in_a_config(logits, copy):
    model = copy("llama/hf")
    extras = {"limit": [0.0, float("inf")], "loss": float("nan"), "model_max_length": int(1e30)}
    edit_json(model / "config.json", lambda config: config.update(extras, hidden_size=64.0))
    assert logits(model) == logits(MODELS / "llama/hf")


def test_leftovers_in_a_folder(logits, copy):
    model = copy("llama/hf")
    shutil.copy(MODELS / "qwen3_5_moe/hf" / INDEX, model)  # names none of this folder's files
    for name in ("._model.safetensors", "consolidated.safetensors", "pytorch_model.bin"):
        (model / name).write_bytes(LFS_POINTER)
    assert logits(model) == logits(MODELS / "llama/hf")


def test_a_folder_with_one_gguf_model(logits, copy):
    model = copy("qwen3_moe")
    (model / "mmproj-F16.gguf").write_bytes(LFS_POINTER)
    assert logits(model) == logits(MODELS / "qwen3_moe/model-00003-of-00003.gguf")


def test_gguf_version_2(logits, copy):
    model = copy("llama/model.gguf")
    patch(model, b"GGUF", 0, "<I", 2)
    assert logits(model) == logits(MODELS / "llama/model.gguf")


@pytest.mark.parametrize("prefix", ["", "model.language_model.", "language_model.model."])
def test_other_prefixes(logits, copy, prefix):
    def rename(tensors):
        for name in list(tensors):
            tensors[prefix + name.removeprefix("model.")] = tensors.pop(name)

    model = copy("qwen3_5/hf")
    edit_tensors(model, rename)
    assert logits(model) == logits(MODELS / "qwen3_5/hf")
