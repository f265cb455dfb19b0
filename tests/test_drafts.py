"""Drafts never change a reply, and a drafter is found, or refused, by name."""

import json
import shutil
from pathlib import Path

import gguf
import pytest

MODELS = Path(__file__).parent / "fixtures" / "models"
WITH_HEAD = MODELS / "qwen3_5_moe" / "model.gguf"


@pytest.fixture(scope="module")
def reply(headrace):
    def run(model, *options):
        words = ["--raw", "-p", "the thin thin tin", "-n", 120, "--ignore-eos", "--json"]
        return json.loads(headrace("run", model, *words, *options).stdout)

    return run


def copy_gguf(source, target, keep):
    reader = gguf.GGUFReader(source)
    out = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            out.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        if keep(tensor.name):
            out.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@pytest.mark.parametrize("sampling", [("--temp", 0), ("--temp", 0.7, "--seed", 3)])
def test_a_reply_is_the_same_token_for_token(reply, sampling):
    """With a seed, equal tokens are a stronger claim than an equal distribution."""
    plain = reply(WITH_HEAD, "--draft", "off", *sampling)
    assert plain["drafted"] == 0
    for draft in (["lookup"], ["mtp"], ["mtp", "--draft-max", 15], ["auto"]):
        drafted = reply(WITH_HEAD, "--draft", *draft, *sampling)
        assert drafted["tokens"] == plain["tokens"]
        assert draft == ["auto"] or drafted["drafted"] > drafted["accepted"]


def test_lookup_follows_a_reply_that_repeats(reply):
    report = reply(MODELS / "granitemoe" / "hf", "--temp", 0, "--draft", "lookup")
    assert report["accepted"] > 60
    assert report["decode_tokens"] == 119


def test_a_head_beside_the_model(headrace, reply, tmp_path):
    trunk = tmp_path / "trunk.gguf"
    copy_gguf(WITH_HEAD, trunk, lambda name: not name.startswith("blk.4."))
    done = headrace("inspect", trunk, "--draft", "mtp", status=1)
    assert "trunk.gguf has no MTP head" in done.stderr

    (tmp_path / "mtp-a-broken.gguf").write_text("GGUF")
    shutil.copy(MODELS / "qwen3" / "model.gguf", tmp_path / "mtp-b-foreign.gguf")
    copy_gguf(WITH_HEAD, tmp_path / "mtp-c.gguf", lambda name: name.startswith("blk.4."))
    apart, whole = (reply(model, "--draft", "mtp", "--temp", 0) for model in (trunk, WITH_HEAD))
    assert [apart[key] for key in ("tokens", "drafted", "accepted")] == [
        whole[key] for key in ("tokens", "drafted", "accepted")
    ]


@pytest.mark.parametrize(
    ("model", "options", "status", "cause"),
    [
        ("llama", ["--draft", "mtp"], 1, "no MTP head"),
        ("qwen3_5", ["--draft-model", WITH_HEAD], 1, "of another model"),
        ("qwen3_5_moe", ["--draft-model", "absent.gguf"], 1, "absent.gguf"),
        ("qwen3_5_moe", ["--draft-model", WITH_HEAD, "--draft", "off"], 2, "--draft-model"),
        ("llama", ["--draft-max", 16], 2, "at most 15"),
        ("llama", ["--draft", "always"], 2, "auto, off, lookup or mtp"),
    ],
)
def test_refusals(headrace, model, options, status, cause):
    assert cause in headrace("inspect", MODELS / model / "hf", *options, status=status).stderr


def test_bench_drafts_only_when_asked(headrace):
    words = ["bench", MODELS / "granitemoe" / "hf", "--prompt", 9, "--gen", 50, "--json"]
    for options in ([], ["--draft", "lookup", "--parallel", 2]):
        report = json.loads(headrace(*words, "--ctx", 59, *options).stdout)
        assert (report["accepted"] > 0) == bool(options)
