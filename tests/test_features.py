"""Every feature of the engine, against every family that has experts.

The models are generated, since the fixtures are too small to stream. Each family's own drafter is
tested on its fixture, in unit/runtime/draft.c.
"""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

pytest_plugins = ["serving"]

FAMILIES = {
    "qwen35": ["--mtp"],
    "qwen35-mlx": ["--format", "mlx"],
    "flash-next": ["--preset", "flash-tiny"],
    "gemma4": ["--preset", "gemma-tiny"],
}
COMMON = "--ctx", 384, "--threads", 1
TEXT = "The mill stood by the river, and the race fed its wheel. "


@dataclass
class Subject:
    headrace: object
    serve: object
    model: Path
    folder: Path
    tight: tuple = ()  # a budget that holds few of the experts

    def report(self, command, *words):
        return json.loads(self.headrace(command, self.model, *words, "--json").stdout)

    def logits(self, *options):
        """Of 40 tokens of prompt, which wrap a sliding window, and 24 of decode."""
        out, words = self.folder / "logits.npy", ("-f", self.folder / "text", "-n", 64)
        found = self.report("eval", *words, "--prefill", 40, "--logits-out", out, *COMMON, *options)
        return out.read_bytes(), found

    def server(self, *options):
        return self.serve(self.model, *COMMON, *options)


@pytest.fixture(scope="module", params=FAMILIES)
def subject(request, headrace, serve, make_model, tmp_path_factory):
    s = Subject(headrace, serve, make_model(*FAMILIES[request.param]), tmp_path_factory.mktemp("s"))
    (s.folder / "text").write_text(TEXT * 4)
    plan = s.report("inspect", *COMMON, "--draft", "off", "--route-bias", 1)
    s.tight = "--mem", plan["least_budget_bytes"] + plan["expert_bytes"] // 6
    s.exact, _ = s.logits()
    return s


def distance(left, right):
    a, b = (np.load(io.BytesIO(logits)) for logits in (left, right))
    return np.median(np.linalg.norm(a - b, axis=1) / np.linalg.norm(a, axis=1))


def complete(server, prompt):
    body = {"prompt": prompt, "max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 2}
    reply = server.ask("/v1/completions", body)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def streaming(s):
    logits, report = s.logits(*s.tight, "--look-ahead", "off")
    assert logits == s.exact
    assert report["decode_expert_misses"] > 0 == report["decode_expert_guesses"]


def look_ahead(s):
    logits, report = s.logits(*s.tight, "--look-ahead", "on")
    assert logits == s.exact
    assert report["decode_good_guesses"] > 0


def profile(s):
    s.report("profile", "-f", s.folder / "text", "-o", s.folder / "profile")
    logits, report = s.logits(*s.tight, "--profile", s.folder / "profile")
    assert logits == s.exact
    assert report["prefill_expert_hits"] > s.logits(*s.tight)[1]["prefill_expert_hits"]


def pack(s):
    s.report("pack", "-o", s.folder / "pack")
    assert s.logits(*s.tight, "--pack", s.folder / "pack")[0] == s.exact


def routing_bias(s):
    """Any bias makes the cache a little smaller, so the rival is one that is too slight to act."""
    bias = *s.tight, "--route-top", 1, "--route-bias"
    (plain, before), (biased, after) = s.logits(*bias, 1e-30), s.logits(*bias, 4)
    assert after["decode_expert_misses"] < before["decode_expert_misses"]
    assert s.exact == plain != biased == s.logits(*bias, 4, "--look-ahead", "off")[0]
    all_early, few = (s.logits(*bias, b, "--look-ahead", "on")[1] for b in (1e-30, 4))
    assert few["decode_expert_guesses"] < all_early["decode_expert_guesses"] / 2


def compressed_kv(s):
    fine, coarse = s.logits("--kv", "q8"), s.logits("--kv", "tq2")
    assert 0 < distance(s.exact, fine[0]) < distance(s.exact, coarse[0])
    assert fine[1]["kv_bytes"] > coarse[1]["kv_bytes"]
    assert s.logits("--kv", "tq2", *s.tight, "--batch", 7)[0] == coarse[0]


def speculation(s):
    """The bias makes the reply repeat itself for a while, and the penalty then ends that."""
    body = {"prompt": TEXT, "max_tokens": 40, "temperature": 0, "logprobs": 2}
    body |= {"logit_bias": {"70": 100, "71": 90}, "frequency_penalty": 2}
    replies = []
    for draft in "off", "lookup":
        with s.server("--draft", draft) as server:
            replies.append(server.ask("/v1/completions", body)["choices"])
            metrics = server.send("/metrics").body.decode()
    assert replies[0] == replies[1]
    counts = dict(re.findall(r"(\w+)_tokens_total (\d+)", metrics))
    assert 0 < int(counts["headrace_accepted"]) < int(counts["headrace_drafted"])


def snapshots(s):
    with s.server("--cache-dir", s.folder / "cache") as server:
        first, cached = complete(server, TEXT * 6)
        assert cached == 0
    with s.server("--cache-dir", s.folder / "cache") as server:
        again, cached = complete(server, TEXT * 6)
        assert cached > 256
    assert again == first


def batches(s):
    prompts = [TEXT[i:] * (i + 1) for i in range(3)]
    with s.server() as server:
        alone = [complete(server, prompt)[0] for prompt in prompts]
    with s.server("--parallel", 3, "--batch", 32) as server, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: complete(server, prompt)[0], prompts)) == alone


FEATURES = (
    streaming,
    look_ahead,
    profile,
    pack,
    routing_bias,
    compressed_kv,
    speculation,
    snapshots,
    batches,
)


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.__name__)
def test_feature(subject, feature):
    feature(subject)


def test_a_bias_does_not_depend_on_the_reader(subject, pread):
    bias = *subject.tight, "--route-top", 1, "--route-bias", 4
    assert subject.logits(*bias)[0] == subject.logits(*bias, *pread)[0]
