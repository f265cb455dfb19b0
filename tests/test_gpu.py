"""A card as a user meets it: its budget, the three tiers, the features, and what can go wrong.

The logits of every family are in test_models.py and test_towers.py, and each op in
unit/backend/cuda.c.
"""

import json
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from test_models import MODELS, log_softmax

FAMILIES = {
    "qwen35": ["--mtp"],
    "qwen35-mlx": ["--format", "mlx"],
    "flash-next": ["--preset", "flash-tiny"],
    "gemma4": ["--preset", "gemma-tiny"],
}
COMMON = "--ctx", 256, "--threads", 2, "--batch", 32
PROMPT, DECODED = 24, 12


def median_kl(logits, reference):
    p, q = log_softmax(reference), log_softmax(logits)
    return np.median((np.exp(p) * (p - q)).sum(axis=1))


def median_error(logits, reference):
    """Squared, over a whole row. KL is too noisy for a ratio: here one logit decides it."""
    return np.median(np.square(logits - reference).mean(axis=1))


@dataclass
class Subject:
    headrace: object
    model: Path
    folder: Path

    def report(self, command, *words):
        return json.loads(self.headrace(command, self.model, *COMMON, *words, "--json").stdout)

    def evaluate(self, *options):
        out, tokens = self.folder / "logits.npy", self.folder / "tokens"
        tokens.write_text(" ".join(str(i * 911 % 2000) for i in range(PROMPT + DECODED)))
        words = "--tokens", tokens, "--prefill", PROMPT, "--logits-out", out
        report = self.report("eval", *words, *options)
        return np.load(out), report

    def check(self, *options):
        """The card is as near to itself, wherever the weights are, as the CPU is to it."""
        logits, report = self.evaluate("--device", "cuda", *options)
        assert median_error(logits, self.on_card) <= median_error(self.on_cpu, self.on_card) * 1.2
        assert 0 < report["peak_vram_bytes"] <= report["vram_budget_bytes"]
        return report

    def least(self, flag, *options):
        """The budget that a refusal names."""
        words = "bench", self.model, *COMMON, "--device", "cuda", *options, flag, "1M"
        refusal = self.headrace(*words, status=1).stderr
        number = refusal.split(f"use {flag} ")[1].split()[0]
        return int(float(number[:-1]) * 1024 ** ("KMG".index(number[-1]) + 1))


def subject_for(headrace, model, folder):
    s = Subject(headrace, model, folder)
    s.on_cpu, _ = s.evaluate("--device", "cpu")
    s.on_card, s.whole = s.evaluate("--device", "cuda")
    s.plan = s.report("inspect", "--device", "cuda", "--draft", "off")
    room = s.plan["least_vram_bytes"] + s.plan["expert_bytes"] // 4
    s.small_card = "--vram", room
    return s


@pytest.fixture(scope="module", params=FAMILIES)
def subject(request, card, headrace, make_model, tmp_path_factory):
    model = make_model(*FAMILIES[request.param])
    return subject_for(headrace, model, tmp_path_factory.mktemp("card"))


@pytest.fixture(scope="module")
def qwen(card, headrace, make_model, tmp_path_factory):
    return subject_for(headrace, make_model("--mtp"), tmp_path_factory.mktemp("card"))


def test_a_large_card_holds_every_expert(subject):
    assert median_kl(subject.on_card, subject.on_cpu) < 0.01
    assert subject.whole["device"] == "cuda"
    assert subject.whole["vram_hits"] == subject.whole["expert_hits"] > 0
    assert subject.whole["expert_misses"] == 0


@pytest.mark.parametrize("misses", ["auto", "cpu", "copy"])
def test_experts_in_ram(subject, misses):
    for stage, prompt in ("prefill", PROMPT), ("decode", 1):
        report = subject.check(*subject.small_card, "--misses", misses, "--prefill", prompt)
        assert 0 < report[f"{stage}_vram_hits"] < report[f"{stage}_expert_hits"]
        assert report["expert_misses"] == 0


def test_experts_on_disk(subject):
    memory = subject.least("--mem", *subject.small_card) + subject.plan["expert_bytes"] // 8
    report = subject.check(*subject.small_card, "--mem", memory, "--prefill", 1)
    assert report["decode_expert_misses"] > 0 and report["decode_vram_hits"] > 0
    assert subject.check(*subject.small_card, "--mem", memory)["prefill_expert_misses"] > 0


def test_dense_weights_that_do_not_fit_stay_in_ram(subject):
    least = subject.least("--vram")
    plan = subject.report("inspect", "--device", "cuda", "--vram", least)
    assert plan["vram_dense_bytes"] < subject.plan["vram_dense_bytes"] / 2
    subject.check("--vram", least)


def test_graphs_change_no_bit(qwen):
    logits, report = qwen.evaluate("--device", "cuda", "--no-graphs")
    assert np.array_equal(logits, qwen.on_card)
    assert report["decode_phase_ms"]["projections"] > 0


@pytest.mark.parametrize("kv", ["f32", "q8", "tq4,tq3"])
def test_each_type_of_keys(qwen, kv):
    on_cpu, _ = qwen.evaluate("--device", "cpu", "--kv", kv)
    on_card, _ = qwen.evaluate("--device", "cuda", "--kv", kv)
    assert median_kl(on_card, on_cpu) < 0.01


def test_a_routing_bias_saves_misses(qwen):
    def missed(*options):
        _, report = qwen.evaluate("--device", "cuda", *qwen.small_card, "--prefill", 1, *options)
        return report["decode_expert_hits"] - report["decode_vram_hits"]

    assert missed("--route-bias", 50, "--route-top", 1) < missed() / 2


@pytest.mark.parametrize("tiered", [False, True])
@pytest.mark.parametrize("draft", ["mtp", "lookup"])
def test_drafts_leave_the_reply_as_it_is(qwen, draft, tiered):
    words = "--raw", "-p", "abcdefabc", "-n", 8, "--temp", 0, "--device", "cuda"
    words += qwen.small_card if tiered else ()
    plain, drafted = (qwen.report("run", *words, "--draft", mode) for mode in ("off", draft))
    assert drafted["tokens"] == plain["tokens"] and drafted["drafted"] > 0


@pytest.mark.parametrize("draft", ["off", "mtp"])
def test_sifted_logits_give_the_same_reply(qwen, draft):
    """A penalty below zero needs every logit on the host. So small a one changes none of them."""
    words = "--raw", "-p", "a", "-n", 12, "--ignore-eos", "--device", "cuda", "--draft", draft
    words += "--temp", 20, "--top-k", 40, "--seed", 1, "--repeat-penalty", 1.2
    sifted = qwen.report("run", *words)["tokens"]
    assert sifted == qwen.report("run", *words, "--frequency-penalty", -1e-30)["tokens"]
    assert sifted != qwen.report("run", *words, "--seed", 2)["tokens"]


def test_a_profile_is_loaded_onto_the_card(qwen):
    text, profile = qwen.folder / "text", qwen.folder / "profile"
    text.write_text("abcdefghijklmnop")
    qwen.headrace("profile", qwen.model, "-f", text, "-o", profile)
    words = "--raw", "-f", text, "-n", 1, "--device", "cuda", *qwen.small_card, "--draft", "off"
    cold, warm = qwen.report("run", *words), qwen.report("run", *words, "--profile", profile)
    assert warm["vram_hits"] > cold["vram_hits"]


def test_a_nan_names_its_layer(card, headrace, tmp_path):
    folder = shutil.copytree(MODELS / "llama" / "hf", tmp_path / "model")
    data = bytearray((folder / "model.safetensors").read_bytes())
    (length,) = struct.unpack_from("<Q", data)
    start, _ = json.loads(data[8 : 8 + length])["model.layers.1.mlp.up_proj.weight"]["data_offsets"]
    data[8 + length + start : 12 + length + start] = b"\xff" * 4
    (folder / "model.safetensors").write_bytes(data)
    for prompt in 1, 40:
        words = "bench", folder, "--device", "cuda", "--prompt", prompt, "--gen", 0
        assert "first in layer 1" in headrace(*words, status=1).stderr


def test_the_driver_sees_no_more_than_the_budget(qwen, command, emulated):
    if emulated or not shutil.which("nvidia-smi"):
        pytest.skip("needs nvidia-smi")
    words = "bench", qwen.model, *COMMON, "--device", "cuda", *qwen.small_card, "--prompt", 100
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    seen = []
    with subprocess.Popen([*command, *map(str, words), "--reps", "40"]) as process:
        while process.poll() is None:
            lines = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
            seen += [
                int(line.split(",")[1]) for line in lines if line.startswith(f"{process.pid},")
            ]
    if not seen:
        pytest.skip("nvidia-smi does not list this process")
    assert max(seen) << 20 <= qwen.small_card[1]


# ---- No card to be had -----------------------------------------------------------------------


def refuse_or_fall_back(headrace, reason, env):
    words = "bench", MODELS / "llama" / "hf", "--prompt", 2, "--gen", 1, "--vram", "1G", "--json"
    done = headrace(*words, env=env)
    assert json.loads(done.stdout)["device"] == "cpu"
    (note,) = done.stderr.splitlines()
    assert reason in note and note.endswith("; using the CPU")
    refusal = headrace(*words, "--device", "cuda", status=1, env=env).stderr
    assert refusal.strip().endswith(note.removesuffix("; using the CPU").split(": ", 1)[-1])


def test_without_a_card(headrace, emulated):
    if emulated:
        pytest.skip("the emulated card is always there")
    refuse_or_fall_back(headrace, "", {"CUDA_VISIBLE_DEVICES": "-1"})


def test_little_memory_starts_no_driver(headrace):
    words = "--prompt", 2, "--gen", 1, "--vram", "1G", "--mem", "200M", "--json"
    done = headrace("bench", MODELS / "llama" / "hf", *words)
    assert json.loads(done.stdout)["device"] == "cpu" and "needs --mem 768M" in done.stderr


@pytest.fixture
def unruly(card, emulated):
    if not emulated:
        pytest.skip("only the emulated card can be made to misbehave")


@pytest.mark.parametrize(("mood", "reason"), [("old", "too old"), ("full", "is full")])
def test_an_unusable_card(unruly, headrace, mood, reason):
    refuse_or_fall_back(headrace, reason, {"EMULATED_CARD": mood})


@pytest.mark.parametrize("launch", [1, 9, 47, 130, 222])
def test_a_failure_ends_the_reply_and_never_changes_it(unruly, qwen, launch):
    words = "run", qwen.model, *COMMON, "--raw", "-p", "a", "-n", 6, "--temp", 0, "--draft", "off"
    words += "--device", "cuda", *qwen.small_card
    done = qwen.headrace(*words, status=1, env={"EMULATED_CARD": launch})
    assert "the graphics card failed" in done.stderr
    assert "bcdefg".startswith(done.stdout.strip())
