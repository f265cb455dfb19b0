"""Gemma 4's towers from end to end: files in, logits out, against transformers.

Each tower's own output, and media in sessions, are in unit/runtime/towers.c.
"""

import json
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import gguf
import numpy as np
import pytest
from test_bounded import measured  # noqa: F401

TOWERS = Path(__file__).parent / "fixtures" / "towers"
SMALL, ROUTED, ODD = TOWERS / "small", TOWERS / "routed", TOWERS / "odd"
LONG_REPEATS = 19  # as in fixtures/make_towers.py
BOUND = 1e-7


def mean_kl(logits, reference):
    p, q = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in (reference * 1.0, logits * 1.0))
    return (np.exp(p) * (p - q)).sum(1).mean()


@pytest.fixture
def evaluate(headrace, tmp_path):
    """Returns the logits of a case, and their mean KL."""

    def path_of(name):
        if name != "long.wav":
            return TOWERS / name
        with (
            wave.open(str(TOWERS / "clip.wav")) as clip,
            wave.open(str(tmp_path / name), "w") as out,
        ):
            out.setparams(clip.getparams())
            out.writeframes(clip.readframes(clip.getnframes()) * LONG_REPEATS)
        return tmp_path / name

    def run(model, case, *options):
        reference, tokens, out = np.load(case), tmp_path / "tokens.txt", tmp_path / "logits.npy"
        tokens.write_text(" ".join(map(str, reference["tokens"])))
        for name in map(str, reference["files"]):
            options += "--image" if name.endswith(".png") else "--audio", path_of(name)
        headrace("eval", model, "--tokens", tokens, "--logits-out", out, *options)
        logits = np.load(out)
        rows = logits[reference["rows"]].astype(np.float64)
        return logits, mean_kl(rows, reference["logits"].astype(np.float64))

    return run


@pytest.fixture
def refusal(headrace):
    def run(model, *options):
        words = "--image", TOWERS / "wide.png", "-p", "the", "-n", 1, *options
        message = headrace("run", model, *words, status=1).stderr
        assert message.count("\n") == 1
        return message

    return run


CASES = [f"small/{case}" for case in ("picture", "clip", "both", "long")]
CASES += ["routed/picture", "routed/both"]


@pytest.mark.parametrize("model", ["hf", "model.gguf"])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(evaluate, case, model):
    reference = TOWERS / f"{case}.npz"
    assert evaluate(reference.parent / model, reference, "--kv", "f32")[1] < BOUND


@pytest.mark.parametrize("case", ["small/both", "small/long", "routed/both"])
def test_a_card_stays_near_transformers(evaluate, card, case):
    reference = TOWERS / f"{case}.npz"
    assert evaluate(reference.parent / "hf", reference, "--device", "cuda")[1] < 1e-4


def test_an_mlx_folder_with_unusual_settings_on_each_isa(evaluate, isa):
    options = "--kv", "f32", "--isa", isa, "--image-tokens", 70
    assert evaluate(ODD / "mlx", ODD / "both.npz", *options)[1] < BOUND


def test_the_processor_gives_the_budget(evaluate, tmp_path):
    model, budget = shutil.copytree(ODD / "mlx", tmp_path / "model"), {"max_soft_tokens": 70}
    files = {"processor_config": {"image_processor": budget}, "preprocessor_config": budget}
    for name, settings in files.items():
        (model / f"{name}.json").write_text(json.dumps(settings))
        assert evaluate(model, ODD / "both.npz", "--kv", "f32")[1] < BOUND
        (model / f"{name}.json").unlink()


@pytest.mark.parametrize("fixture", [SMALL, ROUTED], ids=["causal", "two-way"])
def test_bits_do_not_depend_on_batches_threads_or_budget(headrace, evaluate, fixture):
    model, case = fixture / "model.gguf", fixture / "both.npz"
    whole, kl = evaluate(model, case, "--threads", 1)
    assert kl < 1e-4  # with keys and values of 16 bits
    words = "inspect", model, "--batch", 600, "--threads", 1, "--json"
    tight = json.loads(headrace(*words).stdout)["least_budget_bytes"] + (31 << 20)
    for options in (
        "--batch 67 --threads 3",
        f"--batch 600 --mem {tight} --threads 1",
        "--prefill 2",
    ):
        assert np.array_equal(evaluate(model, case, *options.split())[0], whole), options


def test_two_way_attention_takes_compressed_keys(evaluate):
    model, case = ROUTED / "hf", ROUTED / "both.npz"
    whole, kl = evaluate(model, case, "--kv", "q8")
    assert kl < 1e-2
    assert np.array_equal(evaluate(model, case, "--kv", "q8", "--batch", 40)[0], whole)


def rewrite(source, target, change):
    """Copies a GGUF file. `change` gives each tensor's data and type, or None to drop it."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "clip")
    for field in reader.fields.values():
        if field.name.startswith("clip."):
            writer.add_key_value(field.name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        if changed := change(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type)):
            writer.add_tensor(tensor.name, gguf.quantize(*changed), raw_dtype=changed[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


F32, Q8_0 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q8_0


def test_a_quantised_mmproj_stays_near(evaluate, tmp_path):
    def quantise(name, data):
        return data, Q8_0 if data.ndim == 2 and data.shape[1] % 32 == 0 else F32

    mmproj = rewrite(SMALL / "mmproj.gguf", tmp_path / "q8.gguf", quantise)
    kl = evaluate(SMALL / "model.gguf", SMALL / "both.npz", "--kv", "f32", "--mmproj", mmproj)[1]
    assert BOUND < kl < 1e-2


def test_a_gguf_takes_the_towers_of_a_folder(evaluate):
    options = "--kv", "f32", "--mmproj", SMALL / "hf"
    assert evaluate(SMALL / "model.gguf", SMALL / "both.npz", *options)[1] < BOUND


def test_a_faulty_file_beside_the_model_matters_only_to_media(headrace, refusal, tmp_path):
    model = shutil.copy(SMALL / "model.gguf", tmp_path)
    assert "put its mmproj file beside it" in refusal(model)
    (tmp_path / "mmproj-BF16.gguf").write_bytes((SMALL / "mmproj.gguf").read_bytes()[:100000])
    headrace("run", model, "-p", "the", "-n", 1)
    assert "mmproj-BF16.gguf" in refusal(model)
    shutil.copy(SMALL / "mmproj.gguf", tmp_path / "mmproj-F16.gguf")
    headrace("run", model, "--image", TOWERS / "wide.png", "-p", "the", "-n", 1)
    assert "--mmproj is off" in refusal(model, "--mmproj", "off")


def test_the_wrong_file_is_refused(refusal, tmp_path):
    model, mmproj = SMALL / "model.gguf", SMALL / "mmproj.gguf"
    assert "holds no tower" in refusal(model, "--mmproj", model)
    qwen = TOWERS.parent / "models" / "qwen3" / "model.gguf"
    assert "only Gemma 4" in refusal(qwen, "--mmproj", mmproj)
    changes = {
        "for a model of width 16": ("mm.input_projection.weight", lambda data: data[:16]),
        "lacks the tensor v.blk.1.ffn_up.weight": ("v.blk.1.ffn_up.weight", None),
        "a.blk.1.conv_dw.weight has shape [32, 4]": ("a.blk.1.conv_dw.weight", lambda d: d[:, :4]),
        "NaN or infinity in the tower": ("v.blk.0.attn_v.weight", lambda data: data * np.nan),
    }
    for message, (victim, harm) in changes.items():

        def change(name, data, victim=victim, harm=harm):
            return (data, F32) if name != victim else harm and (harm(data).copy(), F32)

        assert message in refusal(model, "--mmproj", rewrite(mmproj, tmp_path / "x.gguf", change))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("hidden_activation", "silu", "hidden_activation silu"),
        ("num_hidden_layers", 1, "more than its 1 layers"),
        ("num_hidden_layers", 3, "lacks the tensor vision_tower.encoder.layers.2"),
        ("patch_size", 8, "input_proj.weight has shape [32, 768]"),
        ("pooling_kernel_size", 0, "pooling_kernel_size is 0"),
    ],
)
def test_a_faulty_tower_leaves_the_other(headrace, refusal, tmp_path, key, value, message):
    model = shutil.copytree(SMALL / "hf", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["vision_config"][key] = value
    (model / "config.json").write_text(json.dumps(config))
    assert message in refusal(model)
    headrace("run", model, "--audio", TOWERS / "clip.wav", "-p", "the", "-n", 1)


def test_a_faulty_budget_names_its_file(refusal, tmp_path):
    model = shutil.copytree(SMALL / "hf", tmp_path / "model")
    (model / "preprocessor_config.json").write_text('{"max_soft_tokens": "70"}')
    assert "in preprocessor_config.json, max_soft_tokens" in refusal(model)


def test_a_picture_wider_than_the_position_table_is_refused(refusal):
    assert "64 patches along a side" in refusal(SMALL / "hf", "--image-tokens", 560)


def test_a_tower_larger_than_the_budget_runs_inside_it(headrace, measured, tmp_path):  # noqa: F811
    """Half of the audio tower at its real size, for a tiny text model."""
    mmproj, bench = tmp_path / "real.gguf", Path(__file__).parent.parent / "bench"
    code = "from tower_model import *; import sys; rng = np.random.default_rng(0)\n"
    code += "write(sys.argv[1], {'audio': Tower(6, 1024, 8, 4096)}, 32, 'Q8_0', rng)"
    subprocess.run([sys.executable, "-c", code, mmproj], cwd=bench, check=True)
    words = "run", SMALL / "model.gguf", "--mmproj", mmproj, "--audio", TOWERS / "clip.wav"
    words += "-p", "the", "-n", 8, "--temp", 0, "--threads", 2
    (roomy, high), (tight, low) = (measured(*words, "--mem", size) for size in ("1G", "100M"))
    assert low <= 100 << 20 < 150 << 20 < high
    assert tight["tokens"] == roomy["tokens"]
    assert "raise --mem" in headrace(*words, "--mem", "64M", status=1).stderr
    mmproj.unlink()
