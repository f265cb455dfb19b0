"""Every family and format gives the logits of transformers, or of mlx-lm for MLX folders.

fixtures/make_models.py wrote the files and the references.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

MODELS = Path(__file__).parent / "fixtures" / "models"

# Rounding can flip a near tie in a router, so anything below full precision goes by the median.
MATCH = np.mean, 1e-7
F16_KV = np.median, 1e-6

FLOAT_FILES = [
    "gemma4/hf",
    "gemma4/model.gguf",
    "gemma4_moe/hf",
    "gemma4_moe/model.gguf",
    "granitemoe/hf",
    "granitemoe/model.gguf",
    "llama/hf",
    "llama/model.gguf",
    "llama3/hf",
    "llama3/model.gguf",
    "qwen3/hf",
    "qwen3/model.gguf",
    "qwen3_5/hf",
    "qwen3_5/model.gguf",
    "qwen3_5_moe/hf",
    "qwen3_5_moe/model.gguf",
    "qwen3_moe/hf",
    "qwen3_moe/model-00001-of-00003.gguf",
    "qwen3_moe/model-00003-of-00003.gguf",
    "qwen4_exp/hf",
    "qwen4_exp/model.gguf",
    "fp8/hf",
]
# Quantised weights meet int8 activations, which the references lack. Each bound is about twice
# that noise; on the two GGUF files llama.cpp shows the same noise (2.6e-3 and 1.7e-3).
QUANTISED_FILES = {
    "q4_k_m/model.gguf": 5e-3,
    "gguf_mixed/model.gguf": 4e-3,
    "mlx_gemma4/mlx": 1e-3,
    "mlx_granitemoe/mlx": 5e-5,
    "mlx_mixed/mlx": 4e-3,
    "mlx_mxfp4/mlx": 1e-3,
    "mlx_qwen3_5/mlx": 2e-3,
    "mlx_qwen4_exp/mlx": 6e-5,
}
CASES = [
    *((file, "f32", MATCH) for file in FLOAT_FILES),
    *((file, "f16", F16_KV) for file in ("llama/hf", "llama3/hf", "qwen3_5_moe/model.gguf")),
    ("qwen4_exp/hf", "f16", F16_KV),
    *((file, "f32", (np.median, limit)) for file, limit in QUANTISED_FILES.items()),
]
PATHS = {"prefill": [], "decode": ["--prefill", 1], "both": ["--prefill", 23, "--batch", 9]}


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


@pytest.fixture
def divergence(headrace, tmp_path):
    """Runs a model on a fixture's tokens. Returns the KL of each stored row, and the report."""

    def run(model, fixture, *options):
        out, tokens = tmp_path / "logits.npy", fixture / "tokens.txt"
        done = headrace("eval", model, "--tokens", tokens, "--logits-out", out, "--json", *options)
        reference = np.load(fixture / "reference.npz")
        theirs, ours = log_softmax(reference["logits"]), log_softmax(np.load(out))
        assert ours.shape == (len(tokens.read_text().split()), theirs.shape[1])
        kl = (np.exp(theirs) * (theirs - ours[reference["rows"]])).sum(axis=1)
        return kl, json.loads(done.stdout)

    return run


def test_every_fixture_is_in_the_table():
    listed = {file.split("/")[0] for file, _, _ in CASES}
    assert listed == {path.name for path in MODELS.iterdir() if path.is_dir()}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("file", "kv", "bound"), CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES])
def test_logits_match_the_reference(divergence, isa, file, kv, bound, path):
    model = MODELS / file
    kl, report = divergence(model, model.parent, "--isa", isa, "--kv", kv, *PATHS[path])
    average, limit = bound
    assert report["isa"] == isa
    assert average(kl) < limit


@pytest.mark.parametrize("path", ["prefill", "both"])
@pytest.mark.parametrize("file", FLOAT_FILES)
def test_a_card_stays_near_the_reference(divergence, card, file, path):
    """Its tensor cores take halves."""
    model = MODELS / file
    kl, report = divergence(model, model.parent, "--device", "cuda", *PATHS[path])
    assert report["device"] == "cuda"
    assert np.median(kl) < 1e-4


@pytest.mark.parametrize("path", ["prefill", "both"])
@pytest.mark.parametrize("file", QUANTISED_FILES)
def test_a_card_is_as_near_as_the_cpu(divergence, card, file, path):
    model = MODELS / file
    on_card, on_cpu = (
        np.median(divergence(model, model.parent, "--device", device, *PATHS[path])[0])
        for device in ("cuda", "cpu")
    )
    assert on_card <= 1.2 * on_cpu


def read_bf16_folder(folder):
    return {
        name: (np.frombuffer(entry["data"], np.uint16).astype(np.uint32) << 16)
        .view(np.float32)
        .reshape(entry["shape"])
        for file in folder.glob("*.safetensors")
        for name, entry in safetensors.deserialize(file.read_bytes())
    }


def as_f32(weights):
    return weights


def as_f16(weights):
    return {name: tensor.astype(np.float16) for name, tensor in weights.items()}


def with_single_experts(weights):
    single = {}
    for name, tensor in weights.items():
        stem, _, fused = name.partition(".experts.")
        if not fused:
            single[name] = tensor
            continue
        roles = fused.removesuffix("_proj").split("_")
        for index, expert in enumerate(tensor):
            for role, matrix in zip(roles, np.split(expert, len(roles)), strict=True):
                single[f"{stem}.experts.{index}.{role}_proj.weight"] = matrix
    return single


def with_text_only_prefix(weights):
    return {name.replace("language_model.", ""): tensor for name, tensor in weights.items()}


@pytest.mark.parametrize("change", [as_f32, as_f16, with_single_experts, with_text_only_prefix])
def test_other_exports_of_a_model_match_too(divergence, tmp_path, change):
    fixture, folder = MODELS / "qwen3_5_moe", tmp_path / "model"
    shutil.copytree(fixture / "hf", folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(change(read_bf16_folder(fixture / "hf")), folder / "model.safetensors")
    kl, _ = divergence(folder, fixture, "--kv", "f32")
    average, limit = MATCH
    assert average(kl) < limit
