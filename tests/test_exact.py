"""Logits are the same bits whatever the budget, the threads, the batch and the reader."""

import hashlib
import json

import numpy as np
import pytest


class Runs:
    """Evaluates one model on one list of tokens, first through prefill and then through decode."""

    def __init__(self, headrace, model, folder, prompt, steps):
        self.headrace, self.model, self.folder = headrace, model, folder
        self.prompt, self.context = prompt, prompt + steps
        tokens = np.random.default_rng(1).integers(0, 2048, self.context)
        (folder / "tokens.txt").write_text(" ".join(map(str, tokens)))

    def plan(self, *options):
        done = self.headrace("inspect", self.model, "--ctx", self.context, "--json", *options)
        return json.loads(done.stdout)

    def __call__(self, *options):
        """Returns a digest of the logits, and the report."""
        out = self.folder / "logits.npy"
        words = ["--tokens", self.folder / "tokens.txt", "--prefill", self.prompt]
        words += ["--ctx", self.context, "--logits-out", out, "--json", *options]
        report = json.loads(self.headrace("eval", self.model, *words).stdout)
        assert np.load(out).std() > 1
        return hashlib.sha256(out.read_bytes()).hexdigest(), report

    def squeezed(self, *options, spare=0.0):
        """Runs with the least budget, plus a share of the experts' bytes."""
        plan = self.plan(*options)
        budget = plan["least_budget_bytes"] + int(spare * plan["expert_bytes"])
        digest, report = self("--mem", budget, *options)
        evicted = report["expert_misses"] > plan["layers"] * plan["experts"]
        return digest, evicted


@pytest.fixture(scope="module", params=["gguf", "mlx"])
def runs(request, headrace, make_model, tmp_path_factory):
    model = make_model("--format", request.param)
    return Runs(headrace, model, tmp_path_factory.mktemp("exact"), prompt=45, steps=15)


@pytest.fixture(scope="module")
def resident(runs):
    assert runs.plan("--mem", "1G")["resident"]
    return runs("--mem", "1G", "--threads", 2)[0]


@pytest.mark.parametrize("spare", [0, 0.1, 0.4])
def test_budgets(runs, resident, spare):
    assert runs.squeezed(spare=spare) == (resident, True)


@pytest.mark.parametrize(
    "options",
    [
        "--threads 1",
        "--threads 3",
        "--threads 7",
        "--batch 1",
        "--batch 5",
        "--batch 19",
        "--reader pread",
        "--reader pread --buffered",
    ],
)
def test_settings_while_streaming(runs, resident, options):
    assert runs.squeezed(*options.split()) == (resident, True)


@pytest.mark.parametrize("options", [[], ["--buffered"]], ids=["direct", "buffered"])
def test_io_uring(runs, resident, options):
    if "uring" not in runs.plan()["reader"]:
        pytest.skip("io_uring is not available")
    assert runs.squeezed("--reader", "uring", *options) == (resident, True)


@pytest.mark.parametrize("options", ["--threads 1", "--threads 5 --batch 33"])
def test_settings_while_resident(runs, resident, options):
    assert runs("--mem", "1G", *options.split())[0] == resident


def test_across_pages_of_keys_and_values(headrace, make_model, tmp_path):
    runs = Runs(headrace, make_model("--format", "gguf"), tmp_path, prompt=505, steps=15)
    roomy, _ = runs("--mem", "1G", "--threads", 1)
    assert runs.squeezed("--threads", 3, "--batch", 67) == (roomy, True)


def test_each_instruction_set_is_exact_in_itself(headrace, make_model, tmp_path, isa):
    model = make_model("--expert-type", "IQ2_XS")
    runs = Runs(headrace, model, tmp_path, prompt=40, steps=4)
    roomy, _ = runs("--isa", isa, "--mem", "1G", "--threads", 1)
    assert runs.squeezed("--isa", isa, "--threads", 3, "--batch", 5, "--ctx", 64) == (roomy, True)
