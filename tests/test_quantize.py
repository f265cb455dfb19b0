"""quantize, shrink and --quantize. Files that llama.cpp's converter wrote are the reference."""

import json
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

MODELS = Path(__file__).parent / "fixtures" / "models"
MOE = MODELS / "qwen3_5_moe"
# Neither engine heeds the first two, and the converter writes an interval of 4 for any model.
LOOSE_KEYS = ("ggml.scores", "ggml.mask_token_id", "qwen4exp.full_attention_interval")
TEXT = " ".join(f"the {n * 7919 % 1000} rivers in a thin land are there" for n in range(24))


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_of(tensor):
    return gguf.quants.dequantize(tensor.data, tensor.tensor_type).ravel()


def types_of(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def kl_from(headrace, reference, model, *flags):
    tokens = ["--tokens", MODELS / "qwen3" / "tokens.txt", "--kv", "f32"]
    done = headrace("eval", model, *tokens, "--reference", reference, "--json", *flags)
    return json.loads(done.stdout)["kl_mean"]


@pytest.mark.parametrize(
    "name", ["llama3", "granitemoe", "qwen3", "qwen3_5_moe", "qwen4_exp", "gemma4"]
)
def test_a_folder_becomes_what_the_converter_makes_of_it(headrace, out, name):
    headrace("quantize", MODELS / name / "hf", "--type", "F32", "-o", out)
    ours, theirs = gguf.GGUFReader(out), gguf.GGUFReader(MODELS / name / "model.gguf")
    made = tensors_of(out)
    assert made.keys() == {tensor.name for tensor in theirs.tensors}
    for tensor in theirs.tensors:
        np.testing.assert_allclose(values_of(made[tensor.name]), values_of(tensor), rtol=1e-6)
    for key, field in theirs.fields.items():
        if not key.startswith(("GGUF.", "general.")) and not key.endswith(LOOSE_KEYS):
            assert ours.fields[key].contents() == field.contents(), key
    assert kl_from(headrace, MODELS / name / "hf", out) < 1e-9


@pytest.mark.parametrize(
    "name", ["fp8/hf", "qwen3_moe/model-00002-of-00003.gguf", "llama/hf", "gemma4_moe/hf"]
)
def test_other_sources_keep_their_logits(headrace, out, name):
    headrace("quantize", MODELS / name, "--type", "F32", "-o", out)
    assert kl_from(headrace, MODELS / name, out) < 1e-9


@pytest.mark.parametrize("name", ["mlx_mixed", "mlx_gemma4", "mlx_qwen4_exp"])
def test_mlx_keeps_its_logits_but_for_the_rounding_of_inputs(headrace, out, name):
    headrace("quantize", MODELS / name / "mlx", "--type", "F32", "-o", out)
    assert kl_from(headrace, MODELS / name / "mlx", out) < 0.02


@pytest.mark.parametrize("name", sorted(p.parent.name for p in MODELS.glob("*/model.gguf")))
def test_every_family_can_be_requantised(headrace, out, name):
    model = MODELS / name / "model.gguf"
    headrace("quantize", model, "--type", "Q8_0", "-o", out)
    assert tensors_of(out).keys() == tensors_of(model).keys()
    assert kl_from(headrace, model, out) < 0.05


@pytest.mark.parametrize(
    "kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q5_1", "MXFP4"]
)
def test_gguf_py_decodes_our_blocks(headrace, out, kind):
    model = MODELS / "q4_k_m" / "model.gguf"
    done = headrace("quantize", model, "--type", kind, "--pure", "-o", out)
    assert "quantised already" in done.stderr
    before, checked = tensors_of(model), 0
    for name, tensor in tensors_of(out).items():
        old, new = values_of(before[name]), values_of(tensor)
        if tensor.tensor_type == before[name].tensor_type:
            assert tensor.data.tobytes() == before[name].data.tobytes()
        bits = 8 * int(tensor.n_bytes) / old.size
        assert np.linalg.norm(new - old) <= 2.5 * 2**-bits * np.linalg.norm(old), name
        checked += tensor.tensor_type.name == kind
    assert checked


def test_mixes_experts_and_overrides(headrace, out):
    words = ["--type", "q4_k_m", "--expert-type", "MXFP4", "-o", out]
    rules = "attn_q=Q5_1, blk.1.ffn_down_exps=Q2_0, blk.0.ffn_up_exps=Q8_0"
    done = headrace("quantize", MOE / "hf", *words, "--tensor-type", rules, "--json")
    assert json.loads(done.stdout)["bytes"] == out.stat().st_size and not done.stderr
    types = types_of(out)
    expected = {
        "output": "Q8_0",  # no row of this model holds a block of 256
        "blk.3.attn_k": "Q5_0",
        "blk.3.attn_q": "Q5_1",
        "blk.0.ffn_up_exps": "Q8_0",
        "blk.1.ffn_up_exps": "MXFP4",
        "blk.1.ffn_down_exps": "IQ4_NL",
        "blk.1.ffn_down_shexp": "BF16",  # nor one of 32 here
        "blk.1.ffn_gate_inp": "F32",
        "blk.1.attn_norm": "F32",
    }
    assert {name: types[f"{name}.weight"] for name in expected} == expected


def test_the_bytes_depend_on_neither_threads_nor_instructions(headrace, out):
    words = ["quantize", MOE / "hf", "--type", "Q4_0", "-o", out, "--force"]
    headrace(*words, "--threads", 1, "--isa", "scalar")
    first = out.read_bytes()
    headrace(*words, "--threads", 3)
    assert out.read_bytes() == first


@pytest.mark.parametrize("model", [MOE / "model.gguf", MODELS / "qwen3" / "hf"])
def test_quantising_at_load_gives_the_logits_of_the_file(headrace, out, tmp_path, model):
    tokens = ["--tokens", MODELS / "qwen3" / "tokens.txt", "--logits-out"]
    keep = ["--tensor-type", "token_embd=BF16"] if model.is_file() else []
    headrace("quantize", model, "--type", "Q4_K_M", *keep, "-o", out)
    headrace("eval", out, *tokens, tmp_path / "file.npy")
    headrace("eval", model, "--quantize", "Q4_K_M", *tokens, tmp_path / "load.npy")
    assert np.array_equal(np.load(tmp_path / "file.npy"), np.load(tmp_path / "load.npy"))
    assert kl_from(headrace, model, model, "--quantize", "Q4_K_M") == kl_from(headrace, model, out)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--type", "Q9"], 2, "Q4_K_M"),
        ([], 2, "--type"),
        (["--tensor-type", "attn_norm=Q8_0"], 2, 'no matrix is named "attn_norm"'),
        (["--tensor-type", "attn_q"], 2, "NAME=TYPE"),
        (["--type", "Q8_0", "--mem", "20M"], 1, "use --mem"),
    ],
)
def test_bad_requests_are_refused(headrace, out, flags, status, message):
    assert message in headrace("quantize", MOE / "hf", "-o", out, *flags, status=status).stderr
    assert not any(out.parent.iterdir())


def test_nothing_is_replaced_unasked_and_the_input_never(headrace, out, tmp_path):
    folder = shutil.copytree(MOE / "hf", tmp_path / "hf")
    out.write_text("mine")
    assert "--force" in headrace("quantize", folder, "--type", "Q8_0", "-o", out, status=1).stderr
    assert out.read_text() == "mine"
    headrace("quantize", folder, "--type", "Q8_0", "-o", out, "--force")
    assert list(out.parent.iterdir()) == [out]
    (tmp_path / "link").symlink_to(out)
    for model, target in [(folder, folder / "config.json"), (tmp_path / "link", out)]:
        before = target.read_bytes()
        done = headrace("quantize", model, "--type", "Q4_0", "-o", target, "--force", status=1)
        assert "is an input" in done.stderr and target.read_bytes() == before


@pytest.mark.parametrize("name", ["blk.2.ffn_up_exps.weight", "output_norm.weight"])
def test_nan_is_refused_by_name(headrace, out, tmp_path, name):
    model = shutil.copy(MOE / "model.gguf", tmp_path)
    with Path(model).open("r+b") as file:
        file.seek(tensors_of(model)[name].data_offset)
        file.write(b"\xff" * 4)
    done = headrace("quantize", model, "--type", "Q4_0", "-o", out, status=1)
    assert name in done.stderr and "NaN" in done.stderr and not any(out.parent.iterdir())


def test_a_write_that_fails_leaves_the_old_file(command, out):
    out.write_text("mine")
    done = subprocess.run(
        [*command, "quantize", MOE / "hf", "--type", "F32", "-o", out, "--force"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and str(out) in done.stderr
    assert out.read_text() == "mine" and list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_model(command, out, text, ending):
    words = ["shrink", MOE / "hf", "--to", "200K", "-f", text, "-o", out]
    start = ["env", "--default-signal=INT", *command]  # a background job inherits an ignored one
    with subprocess.Popen([*start, *words], stderr=subprocess.PIPE, text=True) as process:
        assert any("has a KL" in line for line in process.stderr)  # one file is written by now
        process.send_signal(ending)
    assert process.returncode == -ending and not out.exists()


@pytest.mark.parametrize("kibibytes", [200, 330, 500])
def test_shrink_fills_the_size(headrace, out, text, kibibytes):
    done = headrace("shrink", MOE / "hf", "--to", f"{kibibytes}K", "-f", text, "-o", out, "--json")
    report = json.loads(done.stdout)
    assert 0.97 * kibibytes <= out.stat().st_size / 1024 <= kibibytes
    assert report["bytes"] == out.stat().st_size and report["expected_tok_s"] > 0
    tried = [float(line.split()[-1]) for line in done.stderr.splitlines() if "has a KL" in line]
    assert "plan 1:" in done.stderr and report["kl_mean"] == pytest.approx(min(tried), rel=1e-3)
    assert list(out.parent.iterdir()) == [out]


def test_shrink_names_the_smallest_size_and_reaches_it_by_pruning(headrace, out, text):
    words = ["shrink", MOE / "hf", "-f", text, "-o", out, "--json", "--to"]
    least = headrace(*words, "10K", status=2).stderr.split("--to ")[1].split()[0]
    report = json.loads(headrace(*words, least).stdout)
    assert report["experts"] == 3 and report["bytes"] > 0.97 * 1024 * int(least.rstrip("K"))
