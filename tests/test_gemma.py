"""What only Gemma 4 has: rings, borrowed keys, settings for each kind of layer, and an assistant.

Its logits are in test_models.py, and its assistant's guesses in unit/runtime/draft.c.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_models import read_bf16_folder, save_file

MODELS = Path(__file__).parent / "fixtures" / "models"
SMALL, ROUTED = MODELS / "gemma4", MODELS / "gemma4_moe"
S, F = "sliding_attention", "full_attention"


@pytest.fixture
def logits(headrace, tmp_path):
    def run(model, fixture, *options):
        out = tmp_path / "logits.npy"
        headrace("eval", model, "--tokens", fixture / "tokens.txt", "--logits-out", out, *options)
        return np.load(out)

    return run


@pytest.fixture
def changed(tmp_path):
    """A copy of a folder with other settings. None removes one."""

    def copy(folder, **settings):
        target = shutil.copytree(folder, tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        text = config["text_config"] | settings
        config["text_config"] = {key: value for key, value in text.items() if value is not None}
        (target / "config.json").write_text(json.dumps(config))
        return target

    return copy


@pytest.fixture
def refusal(headrace):
    def run(model, *options):
        message = headrace("run", model, "-p", "the", "-n", 1, *options, status=1).stderr
        assert message.count("\n") == 1
        return message

    return run


@pytest.mark.parametrize("fixture", [SMALL, ROUTED], ids=["small", "routed"])
def test_bits_do_not_depend_on_how_the_ring_is_filled(logits, fixture):
    model = fixture / "model.gguf"
    whole = logits(model, fixture, "--threads", 1)
    for options in "--batch 67 --threads 3", "--batch 263 --threads 1", "--prefill 1 --threads 1":
        assert np.array_equal(logits(model, fixture, *options.split()), whole), options


def test_a_prompt_that_stops_early_gives_the_same_reply(headrace, logits, tmp_path):
    """A reply's prompt wants the logits of its last row only; eval wants those of all."""
    model, prompt = SMALL / "model.gguf", "the eth " * 70
    for batch in 1024, 50:
        words = "--raw", "-p", prompt, "-n", 12, "--temp", 0, "--batch", batch, "--json"
        reply = json.loads(headrace("run", model, *words).stdout)["tokens"]
        ids = ["2", *headrace("tokenize", model, "-p", prompt).stdout.split(), *map(str, reply)]
        (tmp_path / "tokens.txt").write_text(" ".join(ids))
        assert list(logits(model, tmp_path)[-13:-1].argmax(axis=1)) == reply


def test_a_sliding_layer_costs_no_memory_a_token(headrace):
    plan = json.loads(headrace("inspect", ROUTED / "hf", "--json").stdout)
    assert plan["kv_bytes_per_token"] == 2 * (24 + 32)  # one global head, its values padded


@pytest.mark.parametrize("file", ["hf", "model.gguf"])
def test_the_template(headrace, file):
    ids = headrace("tokenize", SMALL / file, "--chat", "-p", "<turn|>").stdout.split()
    assert [i for i in map(int, ids) if i < 7] == [2, 5, 6, 5]


def test_the_config_as_transformers_saves_it(logits, changed):
    overrides = {"02": {"head_dim": 24, "num_key_value_heads": 1}}
    gone = dict.fromkeys(["global_head_dim", "num_global_key_value_heads"])
    saved = changed(ROUTED / "hf", per_layer_config=overrides, **gone)
    assert np.array_equal(logits(saved, SMALL), logits(ROUTED / "hf", SMALL))


def test_keys_of_a_borrowing_layer_are_passed_over(logits, changed):
    folder, weights = changed(SMALL / "hf"), read_bf16_folder(SMALL / "hf")
    save_file(weights, folder / "model.safetensors")
    without = logits(folder, SMALL)
    name = "model.language_model.layers.{}.self_attn.k_proj.weight"
    weights[name.format(5)] = weights[name.format(1)]
    save_file(weights, folder / "model.safetensors")
    assert np.array_equal(logits(folder, SMALL), without)


def test_no_other_norm_stands_in_for_a_missing_one(refusal, changed):
    folder, weights = changed(SMALL / "hf"), read_bf16_folder(SMALL / "hf")
    del weights["model.language_model.layers.3.pre_feedforward_layernorm.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "layers.3.pre_feedforward_layernorm" in refusal(folder)


def rope(**sliding):
    return {S: {"rope_theta": 700.0} | sliding, F: {"rope_theta": 9000.0}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_activation": "gelu"}, '"gelu" (hidden_activation)'),
        ({"attention_bias": True}, "attention_bias"),
        ({"attn_logit_softcapping": 50.0}, "cap on attention"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ({"layer_types": [S, F]}, "layer_types lists 2"),
        ({"layer_types": [F] * 6 + [S]}, "in the last layer"),
        ({"layer_types": [F] * 5 + [S, F]}, "layer 5 shares"),
        ({"layer_types": ["chunked_attention"] + [F] * 6}, "chunked_attention"),
        ({"layer_types": None, "sliding_window_pattern": 3}, "sliding_window_pattern"),
        ({"num_kv_shared_layers": 7}, "num_kv_shared_layers"),
        ({"sliding_window": 0}, "sliding_window"),
        ({"final_logit_softcapping": -1}, "final_logit_softcapping"),
        ({"head_dim": 9}, "odd number"),
        ({"per_layer_config": {"0": {"head_dim": 24}}}, "different heads"),
        ({"per_layer_config": {"0": {"sliding_window": 5}}}, "sliding_window for each layer"),
        ({"per_layer_config": {"7": {}}}, "no layer's"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {"rope_theta": 700.0}}, "no entry for full_attention"),
        ({"rope_parameters": rope(rope_type="yarn")}, '"yarn"'),
        ({"rope_parameters": rope(partial_rotary_factor=0.5)}, "partial_rotary_factor"),
        ({"enable_moe_block": True}, "num_experts is missing"),
    ],
)
def test_a_setting_that_cannot_be_followed(refusal, changed, settings, cause):
    assert cause in refusal(changed(SMALL / "hf", **settings))


def test_an_unknown_variant(refusal, changed):
    config = changed(SMALL / "hf") / "config.json"
    config.write_text(config.read_text().replace('"gemma4"', '"gemma4_novel"'))
    assert '"gemma4_novel"' in refusal(config.parent)


@pytest.mark.parametrize(
    ("fixture", "ring"), [(SMALL, 256), (ROUTED, 512)], ids=["small", "routed"]
)
def test_the_assistant_leaves_a_reply_as_it_is_while_the_ring_wraps(headrace, fixture, ring):
    words = "run", fixture / "model.gguf", "--raw", "-p", "eht " * (ring // 4 - 4), "-n", 32
    words += "--seed", 1, "--temp", 1, "--top-k", 8, "--threads", 1, "--json"
    plain = json.loads(headrace(*words, "--draft", "off").stdout)
    drafts = "--draft", "mtp", "--draft-max", 7, "--draft-model", fixture / "assistant" / "hf"
    drafted = json.loads(headrace(*words, *drafts).stdout)
    assert len(plain["tokens"]) == 32
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["drafted"] > 32


@pytest.mark.parametrize(
    ("model", "drafter", "cause"),
    [
        ("gemma4/hf", "gemma4_moe/assistant/hf", "another sliding window"),
        ("mlx_gemma4/mlx", "gemma4/assistant/model.gguf", "another width"),
        ("llama/hf", "gemma4/assistant/model.gguf", "another architecture"),
        ("gemma4/hf", "qwen3_5_moe/model.gguf", "another model"),
        ("gemma4/hf", "gemma4_moe/model.gguf", "no MTP head"),
    ],
)
def test_a_drafter_for_another_model(refusal, model, drafter, cause):
    message = refusal(MODELS / model, "--draft-model", MODELS / drafter)
    assert cause in message
    assert drafter in message


def test_an_assistant_does_not_run_alone(refusal):
    assert "--draft-model" in refusal(SMALL / "assistant" / "model.gguf")
