"""--mem caps the whole process as Linux counts it, and the page cache is no second tier."""

import ctypes
import json
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PROMPT, STEPS = 300, 40
WORK = ["--prompt", PROMPT, "--gen", STEPS, "--reps", 1, "--ctx", PROMPT + STEPS + 8]
MIB = 1 << 20

# A child starts with its parent's peak, so the parent has to be far smaller than pytest.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@pytest.fixture(scope="module")
def measured(binary, own_memory):
    """Runs a command with --json. Returns its report and the kernel's figure for its peak."""

    def run(*args, stdin=""):
        words = [sys.executable, "-S", "-c", MEASURE, binary, *map(str, args), "--json"]
        done = subprocess.run(words, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        report, peak = done.stdout.rstrip().rsplit("\n", 1)
        return json.loads(report), int(peak)

    return run


@pytest.fixture(scope="module", params=["gguf", "mlx"])
def model(request, measured, make_model):
    return make_model("--format", request.param, "--experts", 512)


@pytest.fixture(scope="module")
def plan(headrace, model):
    return json.loads(headrace("inspect", model, *WORK[-2:], "--json").stdout)


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
        address = np.frombuffer(view, np.uint8).ctypes.data
        pages = np.zeros(-(-len(view) // mmap.PAGESIZE), np.uint8)
        mincore = ctypes.CDLL(None).mincore
        assert mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(view)), pages.ctypes) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


def drop_from_cache(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(path):
        pytest.skip("this file system keeps its files in memory")


@pytest.mark.parametrize("spare", [0, 32 * MIB], ids=["least", "more"])
@pytest.mark.parametrize("options", [[], ["--reader", "pread"]], ids=["auto", "pread"])
def test_peak_stays_under_the_budget(measured, model, plan, spare, options):
    budget = plan["least_budget_bytes"] + spare
    assert plan["file_bytes"] > 4 * budget
    report, peak = measured("bench", model, "--mem", budget, *WORK, *options)
    assert report["disk_bytes"] > 2 * budget
    assert peak <= budget
    assert report["peak_rss_bytes"] == pytest.approx(peak, abs=2 * MIB)


def test_a_model_that_fits_is_held_once(measured, model, plan):
    _, peak = measured("bench", model, "--mem", "2G", *WORK)
    assert peak < 1.25 * plan["file_bytes"]


def test_the_page_cache_does_not_grow(measured, model, plan):
    weights = model / "model.safetensors" if model.is_dir() else model
    drop_from_cache(weights)
    report, _ = measured("bench", model, "--mem", plan["least_budget_bytes"], *WORK)
    assert cached_bytes(weights) < 0.05 * report["disk_bytes"]

    weights.read_bytes()  # the probe does see a file that went through the cache
    assert cached_bytes(weights) > 0.05 * report["disk_bytes"]


def test_a_refusal_names_a_budget_that_works(headrace, measured, model):
    refusal = headrace("bench", model, "--mem", "2M", *WORK, status=1)
    assert refusal.stdout == ""
    assert len(refusal.stderr.splitlines()) == 1
    advice, number, unit = re.search(r"--mem (([\d.]+)([MG]))", refusal.stderr).groups()
    _, peak = measured("bench", model, "--mem", advice, *WORK)
    assert peak <= float(number) * {"M": MIB, "G": MIB << 10}[unit]


def test_tokenizing_stays_under_the_budget(headrace, measured, tmp_path):
    model, text = Path(__file__).parent / "fixtures/models/llama/model.gguf", tmp_path / "word.txt"
    text.write_text("in" * 2 * MIB)  # one piece, which takes the most memory
    words = ["eval", model, "-f", text, "-n", 8, "--threads", 1]
    for refused in (words, ["run", model, "-f", text, "--threads", 1]):
        refusal = headrace(*refused, "--mem", "64M", status=1).stderr
        assert "tokenizing" in refusal and refusal.count("\n") == 1
    advice = int(re.search(r"--mem (\d+)M", refusal)[1])
    _, peak = measured(*words, "--mem", f"{advice}M")
    assert 64 * MIB < peak <= advice * MIB


@pytest.mark.parametrize("model", ["gguf"], indirect=True)
def test_cached_conversations_stay_under_the_budget(measured, model, plan, tmp_path):
    budget = plan["least_budget_bytes"]
    lines = "/clear\n".join(f"Question {n}?\n" for n in [*range(12), 0])
    words = "chat", model, "--mem", budget, *WORK[-2:], "-n", 2, "--cache-dir", tmp_path
    report, peak = measured(*words, "--temp", 0, stdin=lines)
    assert peak <= budget
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) > budget - peak
    first, *_, again = report["turns"]
    assert again["text"] == first["text"]


@pytest.mark.parametrize("how", ["imatrix", "prune --keep 16 --heal"])
def test_calibrating_stays_under_the_budget(headrace, measured, make_model, tmp_path, how):
    (tmp_path / "text").write_text("A headrace feeds the wheel. " * 20)
    words = [*how.split(), make_model(), "-f", tmp_path / "text", "-n", 150, "--chunk", 30]
    refusal = headrace(*words, "-o", tmp_path / "out", "--mem", "40M", status=1).stderr
    advice = int(re.search(r"--mem (\d+)M", refusal)[1])
    _, peak = measured(*words, "-o", tmp_path / "out", "--mem", f"{advice}M")
    assert peak <= advice * MIB
