"""Qwen3.8-Flash-Next as its releases differ, and what is refused. test_models.py has the logits."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file
from test_models import MODELS, log_softmax

FIXTURE, MLX = MODELS / "qwen4_exp", MODELS / "mlx_qwen4_exp"
VARIANTS = np.load(FIXTURE / "variants.npz")
TABLE = "per_layer_token_embd.weight"
PLE = "model.language_model.layers.1.ple.ple_embedding."
NORM = re.compile(r"(hc_norm|[qk]_norm|[qk]_layernorm|norm_(key|query|conv))\.weight")


def decoded(entry):
    if entry["dtype"] != "BF16":
        return np.frombuffer(entry["data"], {"I64": np.int64, "U32": np.uint32}[entry["dtype"]])
    return (np.frombuffer(entry["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)


@pytest.fixture
def export(tmp_path):
    """Saves a folder again, with other settings and with its tensors changed in place."""

    def save(change=lambda tensors: None, source=FIXTURE / "hf", **settings):
        folder = tmp_path / "model"
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= settings
        (folder / "config.json").write_text(json.dumps(config))
        tensors = {
            name: decoded(entry).reshape(entry["shape"])
            for file in source.glob("*.safetensors")
            for name, entry in safetensors.deserialize(file.read_bytes())
        }
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        return folder

    return save


@pytest.fixture
def logits(headrace, tmp_path):
    def of(model, *options, fixture=FIXTURE):
        out, tokens = tmp_path / "logits.npy", fixture / "tokens.txt"
        headrace("eval", model, "--tokens", tokens, "--logits-out", out, "--kv", "f32", *options)
        return np.load(out)

    return of


@pytest.fixture
def refused(headrace):
    def check(cause, *words, status=1):
        done = headrace("inspect", *words, status=status)
        assert done.stdout == "" and done.stderr.count("\n") == 1, done.stderr
        assert cause in done.stderr

    return check


def divergence(theirs, ours):
    theirs, ours = log_softmax(theirs), log_softmax(ours)
    return (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()


def matches(ours):
    reference = np.load(FIXTURE / "reference.npz")
    return divergence(reference["logits"], ours[reference["rows"]]) < 1e-7


@pytest.mark.parametrize("change", VARIANTS)
def test_each_setting_is_heeded(export, logits, change):
    theirs = VARIANTS[change]
    usual = np.load(FIXTURE / "reference.npz")["logits"][-len(theirs) :]
    assert divergence(theirs, usual) > 1e-5
    ours = logits(export(**json.loads(change)), "--prefill", 290)
    assert divergence(theirs, ours[-len(theirs) :]) < 1e-7


def take_table(tensors):
    shards = sum(".shard_" in name for name in tensors)
    return np.vstack([tensors.pop(f"{PLE}ngram_embedding.shard_{i}.weight") for i in range(shards)])


def whole_table(tensors):
    tensors[f"{PLE}ngram_embedding.weight"] = take_table(tensors)


def turn_convolutions(tensors):
    tensors |= {name: t.swapaxes(1, 2).copy() for name, t in tensors.items() if "conv1d" in name}


def shift_norms(tensors, by=1):
    tensors |= {name: t + np.float32(by) for name, t in tensors.items() if NORM.search(name)}


def as_mlx_lm(tensors):
    """A table for each head, no constants, inject below down, and norms with their 1."""
    table, sizes = take_table(tensors), tensors[f"{PLE}ngram_heads_vocab_sizes"]
    for name in [name for name in tensors if name.startswith((PLE, "mtp."))]:
        del tensors[name]
    for head, rows in enumerate(np.split(table, sizes.cumsum())[:-1]):
        tensors[f"{PLE}ngram_embedding.{head}.weight"] = rows
    for name in [name for name in tensors if "block_inject" in name]:
        down = name.replace("block_inject_weight", "input_mix_weight_down")
        tensors[down] = np.vstack([tensors[down], tensors.pop(name)])
    turn_convolutions(tensors)
    shift_norms(tensors)
    for name in list(tensors):
        tensors[name.replace("language_model.", "")] = tensors.pop(name)


@pytest.mark.parametrize("change", [whole_table, turn_convolutions, as_mlx_lm])
def test_other_exports_match(export, logits, change):
    assert matches(logits(export(change)))


@pytest.mark.parametrize(
    "settings",
    [
        {"layer_types": ["linear_attention"] * 2 + ["qwen_sparse_attention", "indexed_attention"]},
        {"num_experts": 512},  # a pruned release that kept its settings
        {"seed": 5},  # the stored constants count, as in transformers
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_settings_match(export, logits, settings):
    assert matches(logits(export(**settings)))


@pytest.mark.parametrize("options", [[], ["--norms", "shifted"]])
def test_mlx_norms_come_both_ways(export, logits, options):
    shifted = export(shift_norms, MLX / "mlx")
    raw = logits(MLX / "mlx", fixture=MLX)
    assert np.array_equal(logits(shifted, *options, fixture=MLX), raw)
    assert divergence(raw, logits(shifted, "--norms", "raw", fixture=MLX)) > 1e-2


def test_norms_that_could_be_either(export, refused, headrace):
    model = export(lambda tensors: shift_norms(tensors, 0.7), MLX / "mlx")
    refused("--norms raw", model)
    headrace("inspect", model, "--norms", "raw")
    refused("drop --norms", MODELS / "llama" / "hf", "--norms", "raw", status=2)


def test_a_table_in_fp8(export, logits, headrace, tmp_path):
    """Codes 48 to 63 are 0.5 to 1.875, and the top bit is the sign."""
    rng, scale = np.random.default_rng(0), np.float32(0.25)
    codes = rng.integers(48, 64, (432, 12), np.uint8) | rng.integers(0, 2, (432, 12), np.uint8) << 7
    values = (1 + (codes & 7) / 8) * 2.0 ** ((codes >> 3 & 15) - 7.0) * (1 - 2.0 * (codes >> 7))

    def change(tensors):
        take_table(tensors)
        tensors[f"{PLE}ngram_embedding.shard_0.weight"] = codes
        tensors[f"{PLE}ngram_embedding.weight_scale"] = np.array([scale])

    model = export(change)
    data = (model / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = data[8 : 8 + length].replace(b'"U8"', b'"F8_E4M3"')
    (model / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + data[8 + length :]
    )
    table = write_gguf(tmp_path / "table.gguf", {TABLE: values.astype(np.float32) * scale})
    assert np.array_equal(logits(model), logits(FIXTURE / "hf", "--table", table))
    headrace("quantize", model, "--type", "F32", "-o", tmp_path / "one.gguf")
    assert divergence(logits(model), logits(tmp_path / "one.gguf")) < 1e-9


def write_gguf(path, tensors, fields=None):
    out = gguf.GGUFWriter(path, "qwen4exp")
    for key, (value, types) in (fields or {}).items():
        out.add_key_value(key, value, *types)
    for name, tensor in tensors.items():
        out.add_tensor(name, tensor)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def read_gguf():
    file = gguf.GGUFReader(FIXTURE / "model.gguf")
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in file.tensors}
    kept = {key: f for key, f in file.fields.items() if key.startswith(("qwen4exp", "tokenizer"))}
    return tensors, {key: (f.contents(), f.types) for key, f in kept.items()}


def test_the_table_in_a_file_of_its_own(export, logits, refused, headrace, tmp_path):
    tensors, fields = read_gguf()
    rows, count = tensors.pop(TABLE), (2, [gguf.GGUFValueType.UINT16])
    model = write_gguf(tmp_path / "rest.gguf", tensors, fields)
    shard = write_gguf(tmp_path / "a-00002-of-00002.gguf", {TABLE: rows}, {"split.count": count})
    assert matches(logits(model, "--table", shard))
    assert matches(logits(export(take_table), "--table", shard))
    for source in model, tmp_path / "model":
        out = ["-o", tmp_path / "out.gguf", "--force"]
        headrace("quantize", source, "--type", "F32", "--table", shard, *out)
        assert matches(logits(out[1], "--table", shard))
    refused(f"lacks the n-gram table, {TABLE}", model)
    refused("absent.gguf", model, "--table", tmp_path / "absent.gguf")
    refused("rest.gguf holds no n-gram table", model, "--table", model)
    refused("drop --table", MODELS / "llama" / "hf", "--table", shard, status=2)
    for other in rows[:400], rows[:, :8].copy(), np.tile(rows, (20, 1)):
        wrong = write_gguf(tmp_path / "wrong.gguf", {TABLE: other})
        refused("the table that belongs to the model", model, "--table", wrong)


@pytest.mark.parametrize("number", [0, 10, 11])
def test_a_missing_shard(export, refused, number):
    name = f"{PLE}ngram_embedding.shard_{number}.weight"
    refused(name, export(lambda tensors: tensors.pop(name)))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("hc_count", 1, "hc_count"),
        ("hc_lowrank", 9, "input_mix_weight_down"),
        ("indexer_budget", None, "indexer_budget"),
        ("indexer_budget", 18, "indexer_budget"),
        ("indexer_compress_ratio", 3, "indexer_compress_ratio"),
        ("indexer_compress_ratio", 16, "indexer_compress_ratio"),
        ("indexer_kv_heads", 2, "indexer_kv_heads"),
        ("indexer_head_dim", 8, "indexer_head_dim"),
        ("indexer_n_heads", 6, "index_qk_proj"),
        ("output_gate_type", "tanh", "output_gate_type"),
        ("hidden_act", "gelu", "hidden_act"),
        ("attention_bias", True, "attention_bias"),
        ("layer_types", ["linear_attention"] * 2 + ["sliding_attention"] * 2, "sliding_attention"),
        ("ple_layer_ids", [1, 2], "ple_layer_ids"),
        ("ple_layer_ids", [3], "ple_layer_ids"),
        ("ple_layer_ids", [0], "ple_layer_ids"),
        ("ple_layer_ids", 2, "ple_layer_ids"),
        ("ple_layer_ids", [], "layers.1.ple."),
        ("ple_embed_dim", 50, "ple_embed_dim"),
        ("ple_conv_kernel_size", 3, "ple.conv1d"),
        ("ngram_size", 1, "ngram_size"),
        ("ngram_size", 4, "layer_multipliers"),
        ("heads_per_ngram", 3, "ngram_heads_vocab_sizes"),
        ("eos_token_id", None, "eos_token_id"),
    ],
)
def test_a_setting_that_cannot_be_heeded(export, refused, key, value, cause):
    refused(cause, export(**{key: value}))


@pytest.mark.parametrize(
    "name", ["norm", "layers.0.input_layernorm", "layers.2.self_attn.indexer.weights_proj"]
)
def test_a_variant_with_another_tensor(export, refused, name):
    extra = {f"model.language_model.{name}.weight": np.ones(32, np.float32)}
    refused(f"{name}.weight", export(lambda tensors: tensors.update(extra)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.compress_ratios", [0, 0, 0, 0]),
        ("attention.compress_ratios", [0, 0, 4, 2]),
        ("ple.layer_multipliers", [3, 5]),
        ("ple.layers", [0, 1]),
    ],
)
def test_an_unknown_variant_in_a_gguf(refused, tmp_path, key, value):
    tensors, fields = read_gguf()
    fields[f"qwen4exp.{key}"] = value, fields[f"qwen4exp.{key}"][1]
    refused(key, write_gguf(tmp_path / "model.gguf", tensors, fields))


def test_a_nan_in_the_index_is_reported(export, headrace):
    name = "model.language_model.layers.2.self_attn.indexer.k_layernorm.weight"
    model = export(lambda tensors: tensors.update({name: tensors[name] * np.nan}))
    done = headrace("eval", model, "--tokens", FIXTURE / "tokens.txt", status=1)
    assert "first in layer 2" in done.stderr


def test_the_mtp_head_of_another_model(refused):
    other = MODELS / "qwen3_5_moe" / "model.gguf"
    refused("MTP head of another model", FIXTURE / "model.gguf", "--draft-model", other)
    refused("MTP head of another model", other, "--draft-model", FIXTURE / "mtp.gguf")
    refused("MTP head of another model", MLX / "mlx", "--draft-model", FIXTURE / "mtp.gguf")
