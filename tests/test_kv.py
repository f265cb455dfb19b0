"""Compressed keys and values, in whole models."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

MODELS = Path(__file__).parent / "fixtures" / "models"


@pytest.fixture
def evaluate(headrace, tmp_path):
    def run(name, kv, *options):
        folder, out = MODELS / name, tmp_path / "logits.npy"
        words = ["--tokens", folder / "tokens.txt", "--kv", kv, "--logits-out", out, "--json"]
        report = json.loads(headrace("eval", folder / "hf", *words, *options).stdout)
        return np.load(out), report

    return run


@pytest.mark.parametrize("name", ["qwen3_5_moe", "llama"])
def test_each_bit_costs_memory_and_buys_accuracy(evaluate, name):
    exact, _ = evaluate(name, "f32")
    runs = [evaluate(name, kv) for kv in ("q8", "q8,tq4", "tq4", "tq3", "tq2")]
    errors = [np.median(((logits - exact) ** 2).mean(1)) / exact.var() for logits, _ in runs]
    assert errors[0] < 1e-3
    assert all(a < b for a, b in pairwise(errors)), errors
    assert all(a[1]["kv_bytes"] > b[1]["kv_bytes"] for a, b in pairwise(runs))


@pytest.mark.parametrize("kv", ["tq4", "TQ3,q8", "f16,tq2"])
def test_bits_do_not_depend_on_batches_or_threads(evaluate, kv):
    whole, _ = evaluate("qwen3_5_moe", kv, "--threads", 1)
    pieces, _ = evaluate("qwen3_5_moe", kv, "--threads", 3, "--batch", 19, "--prefill", 250)
    assert np.array_equal(whole, pieces)


def test_a_head_size_that_does_not_suit(headrace, evaluate):
    done = headrace("inspect", MODELS / "llama3" / "hf", "--kv", "q8,tq3", status=1)
    assert "tq3" in done.stderr and "is 20" in done.stderr
    exact, coded = (evaluate("llama3", kv)[0] for kv in ("f32", "q8"))
    assert np.median(((coded - exact) ** 2).mean(1)) / exact.var() < 1e-3


@pytest.mark.parametrize("kv", ["q4", "q8,", ",q8", "q8,tq4,tq2", ""])
def test_unknown_types(headrace, kv):
    assert "--kv" in headrace("inspect", MODELS / "llama" / "hf", "--kv", kv, status=2).stderr
