"""imatrix, prune, healing, and what eval adds for them, each against NumPy on eval's dumps."""

import json
import re
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

MODELS = Path(__file__).parent / "fixtures" / "models"
FOLDER = MODELS / "qwen3_5_moe" / "hf"
MOE = MODELS / "qwen3_5_moe" / "model.gguf"
GRANITE = MODELS / "granitemoe" / "model.gguf"
GEMMA = MODELS / "gemma4_moe" / "model.gguf"
DENSE = MODELS / "llama" / "model.gguf"
LAYERS, EXPERTS, ROUTES, WIDTH, SHARED = 4, 7, 3, 64, 48
TOKENS, CHUNK = 1500, 100


@pytest.fixture(scope="module")
def report(headrace):
    return lambda *args, **options: json.loads(headrace(*args, "--json", **options).stdout)


def write_text(path, seed):
    letters = np.random.default_rng(seed).choice(list("abcdefgilmnoprstu  \n"), 2 * TOKENS)
    path.write_text("".join(letters))
    return ["-f", path, "-n", TOKENS, "--chunk", CHUNK, "--threads", 1]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "calibration.txt", 1)


def dump_of(headrace, model, text, folder, *more):
    headrace("eval", model, *text, "--dump", folder, *more)
    return {path.stem: np.load(path) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def dump(headrace, text, tmp_path_factory):
    return dump_of(headrace, MOE, text, tmp_path_factory.mktemp("dump"))


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def floats_of(path):
    tensors = tensors_of(path).items()
    return {name: gguf.dequantize(t.data, t.tensor_type).astype(np.float64) for name, t in tensors}


def hidden_of(weights, layer, kind, x, expert=...):
    """What the down matrix of an expert ("exps") or of the shared one ("shexp") reads."""
    gate, up = (x @ weights[f"blk.{layer}.ffn_{p}_{kind}.weight"][expert].T for p in ("gate", "up"))
    return gate / (1 + np.exp(-gate)) * up


def expert_outputs(weights, layer, x):
    """[experts, tokens, width]"""
    downs = enumerate(weights[f"blk.{layer}.ffn_down_exps.weight"])
    return np.stack([hidden_of(weights, layer, "exps", x, e) @ down.T for e, down in downs])


def route(weights, layer, x):
    """[tokens, experts]: the weight of each expert, which is 0 for all but the chosen."""
    logits = x @ weights[f"blk.{layer}.ffn_gate_inp.weight"].T
    chosen = np.exp(logits) * (logits >= np.sort(logits)[:, -ROUTES, None])
    return chosen / chosen.sum(axis=1, keepdims=True)


def routed_output(weights, layer, x):
    return np.einsum("te,etw->tw", route(weights, layer, x), expert_outputs(weights, layer, x))


def close(actual, expected):
    return np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


# ---- eval


def test_dumps_equal_numpys(dump):
    weights = floats_of(MOE)
    assert dump["input"].shape == (LAYERS, TOKENS, WIDTH)
    for layer, x in enumerate(dump["input"]):
        shares = np.take_along_axis(route(weights, layer, x), dump["experts"][layer], axis=1)
        gate = x @ weights[f"blk.{layer}.ffn_gate_inp_shexp.weight"].reshape(WIDTH, 1)
        assert close(dump["weights"][layer], shares)
        assert close(dump["output"][layer], routed_output(weights, layer, x))
        assert close(dump["shared_hidden"][layer], hidden_of(weights, layer, "shexp", x))
        assert close(dump["shared_gate"][layer], 1 / (1 + np.exp(-gate)))


def test_dumping_changes_no_logit_and_ignores_batches(headrace, text, dump, tmp_path):
    headrace("eval", MOE, *text, "--logits-out", tmp_path / "plain.npy")
    more = ["--logits-out", tmp_path / "tapped.npy", "--batch", 23, "--prefill", 90]
    again = dump_of(headrace, MOE, text, tmp_path / "dump", *more)
    assert (tmp_path / "plain.npy").read_bytes() == (tmp_path / "tapped.npy").read_bytes()
    assert all(np.array_equal(again[name], values) for name, values in dump.items())


def test_dump_without_a_shared_expert(headrace, text, tmp_path):
    names = dump_of(headrace, GRANITE, text, tmp_path).keys()
    assert names == {"input", "experts", "weights", "output"}


def test_several_references_equal_numpys(headrace, report, tmp_path):
    ids = np.random.default_rng(3).integers(271, size=50)
    (tmp_path / "ids").write_text(" ".join(map(str, ids)))
    args = ["--tokens", tmp_path / "ids", "--chunk", 20]
    predicting = [i for i in range(49) if i % 20 != 19]

    def log_softmax(model):
        headrace("eval", model, *args, "--logits-out", tmp_path / "logits.npy")
        logits = np.load(tmp_path / "logits.npy").astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def perplexity(name, log_p):
        surprise = -log_p[predicting, ids[1:][predicting]]
        value = np.exp(surprise.mean())
        return {name: value, f"{name}_se": value * surprise.std(ddof=1) / len(surprise) ** 0.5}

    ours = log_softmax(MOE)
    scores = report("eval", MOE, *args, "--reference", DENSE, "--reference", GRANITE)
    assert scores["kl_mean"] == scores["references"][0]["kl_mean"]
    for found, model in zip(scores["references"], [DENSE, GRANITE], strict=True):
        theirs = log_softmax(model)
        kl = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
        expected = perplexity("ppl", ours) | perplexity("ref_ppl", theirs)
        expected |= {"kl_mean": kl.mean(), "kl_mean_se": kl.std(ddof=1) / 50**0.5}
        expected |= {"kl_median": np.median(kl), "kl_p99": np.quantile(kl, 0.99)}
        assert found["reference"] == str(model)
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)


def test_chunks_start_afresh(headrace, tmp_path):
    headrace(
        "eval",
        MOE,
        "--tokens",
        "-",
        "--chunk",
        3,
        "--logits-out",
        tmp_path / "l.npy",
        stdin="5 6 7 5 6",
    )
    logits = np.load(tmp_path / "l.npy")
    assert np.array_equal(logits[:2], logits[3:])


# ---- imatrix


def read_legacy(path):
    """The mean squares by name, the number of chunks and the name of the text."""
    data, at, means = path.read_bytes(), 4, {}
    for _ in range(*struct.unpack_from("<i", data)):
        (length,) = struct.unpack_from("<i", data, at)
        name, calls, count = struct.unpack_from(f"<{length}sii", data, at + 4)
        means[name.decode()] = np.frombuffer(data, "<f4", count, at + length + 12) / calls
        at += length + 12 + 4 * count
    return means, *struct.unpack_from("<i", data, at), data[at + 8 :].decode()


@pytest.fixture(scope="module")
def imatrix(headrace, text, tmp_path_factory):
    path = tmp_path_factory.mktemp("imatrix") / "imatrix.gguf"
    headrace("imatrix", MOE, *text, "-o", path)
    return path


def test_importance_equals_numpys(imatrix, dump):
    found, weights = floats_of(imatrix), floats_of(MOE)

    def check(layer, name, item, rows):
        assert found[f"blk.{layer}.{name}.weight.counts"].flat[item] == len(rows)
        sums = found[f"blk.{layer}.{name}.weight.in_sum2"].reshape(-1, rows.shape[1])
        assert close(sums[item], np.square(rows, dtype=np.float64).sum(axis=0))

    for layer, x in enumerate(dump["input"]):
        check(layer, "ffn_gate_inp", 0, x)
        check(layer, "ffn_up_shexp", 0, x)
        check(layer, "ffn_down_shexp", 0, dump["shared_hidden"][layer])
        for expert in range(EXPERTS):
            rows = x[(dump["experts"][layer] == expert).any(axis=1)]
            check(layer, "ffn_gate_exps", expert, rows)
            check(layer, "ffn_up_exps", expert, rows)
            check(layer, "ffn_down_exps", expert, hidden_of(weights, layer, "exps", rows, expert))
    assert found["blk.0.ssm_out.weight.counts"] == found["blk.3.attn_q.weight.counts"] == TOKENS


def test_a_folder_gives_the_importance_of_its_gguf(headrace, text, imatrix, tmp_path):
    headrace("imatrix", FOLDER, *text, "-o", tmp_path / "folder.gguf")
    found, expected = floats_of(tmp_path / "folder.gguf"), floats_of(imatrix)
    assert found.keys() == expected.keys()
    assert all(close(found[name], expected[name]) for name in found if "blk.0." in name)


def test_importance_ignores_batches_and_threads(headrace, text, imatrix, tmp_path):
    headrace("imatrix", MOE, *text, "--batch", 17, "--threads", 2, "-o", tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == imatrix.read_bytes()


def test_both_forms_hold_the_same_means(headrace, text, imatrix, tmp_path):
    headrace("imatrix", MOE, *text, "-o", tmp_path / "old.DAT")
    means, chunks, dataset = read_legacy(tmp_path / "old.DAT")
    sums = floats_of(imatrix)
    assert (chunks, dataset, 2 * len(means)) == (TOKENS // CHUNK, "calibration.txt", len(sums))
    for name, mean in means.items():
        assert close(mean, (sums[f"{name}.in_sum2"] / sums[f"{name}.counts"]).ravel())

    def error(*more):
        headrace("quantize", MOE, "--type", "Q4_0", "-o", tmp_path / "q", "--force", *more)
        name = "blk.1.ffn_down_exps.weight"
        squares = (floats_of(tmp_path / "q")[name] - floats_of(MOE)[name]) ** 2
        return (squares * means[name].reshape(EXPERTS, 1, -1)).sum()

    new, old = error("--imatrix", imatrix), error("--imatrix", tmp_path / "old.DAT")
    assert old == pytest.approx(new, rel=1e-3)
    assert old < error()


def test_unreached_experts_are_reported(headrace, dump, text, tmp_path):
    done = headrace("imatrix", MOE, *text, "-n", 2, "-o", tmp_path / "few.dat", "--json")
    reached = dump["experts"][:, :2]
    expected = [[i, e] for i in range(LAYERS) for e in range(EXPERTS) if e not in reached[i]]
    assert json.loads(done.stdout)["unreached"] == expected
    assert f"never reached {len(expected)} experts" in done.stderr
    layer, expert = expected[0]
    means = read_legacy(tmp_path / "few.dat")[0][f"blk.{layer}.ffn_up_exps.weight"]
    assert (means.reshape(EXPERTS, WIDTH)[expert] == 1).all()


@pytest.mark.parametrize("name", ["new.gguf", "old.dat"])
def test_bad_importance_is_refused(headrace, text, tmp_path, name):
    path = tmp_path / name
    quantize = ["--type", "Q4_0", "--imatrix", path, "-o", tmp_path / "out"]
    headrace("imatrix", MOE, *text, "-n", 200, "-o", path)
    assert "another model" in headrace("quantize", GRANITE, *quantize, status=1).stderr
    whole = path.read_bytes()
    for length in [0, 3, 9, 40, len(whole) // 2]:
        path.write_bytes(whole[:length])
        assert name in headrace("quantize", MOE, *quantize, status=1).stderr
    assert (
        "not a sound importance"
        in headrace("quantize", MOE, *quantize, "--imatrix", DENSE, status=1).stderr
    )
    assert list(tmp_path.iterdir()) == [path]


# ---- prune


@pytest.mark.parametrize("rank", ["contribution", "frequency"])
def test_the_best_experts_keep_their_bytes(headrace, text, dump, tmp_path, rank):
    headrace("prune", MOE, *text, "--keep", 4, "--rank", rank, "-o", tmp_path / "out")
    before, after, weights = tensors_of(MOE), tensors_of(tmp_path / "out"), floats_of(MOE)
    assert before.keys() == after.keys()
    kept = [np.arange(4)] * (LAYERS + 1)  # calibration never runs the draft layer
    for layer, x in enumerate(dump["input"]):
        shares = route(weights, layer, x).T
        norms = np.linalg.norm(expert_outputs(weights, layer, x), axis=2)
        merits = (shares * norms if rank == "contribution" else shares > 0).sum(axis=1)
        kept[layer] = np.sort(np.argsort(-merits, kind="stable")[:4])
    for name, tensor in before.items():
        match = re.fullmatch(r"blk\.(\d+)\.ffn_(gate_inp|\w+_exps)\.weight", name)
        expected = tensor.data[kept[int(match[1])]] if match else tensor.data
        assert after[name].data.tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("model", [MOE, GRANITE, GEMMA])
def test_keeping_all_changes_no_logit(headrace, report, text, tmp_path, model):
    keep = report("inspect", model)["experts"]
    headrace("prune", model, *text, "-n", 50, "--keep", keep, "-o", tmp_path / "out")
    assert report("eval", tmp_path / "out", *text, "-n", 50, "--reference", model)["kl_max"] == 0


@pytest.mark.parametrize("model", [MOE, FOLDER, GRANITE, GEMMA])
def test_dropping_an_unused_expert_changes_nothing(headrace, report, text, tmp_path, model):
    facts, one_token = report("inspect", model), [*text, "-n", 1]
    headrace("prune", model, *one_token, "--keep", facts["experts_used"], "-o", tmp_path / "out")
    assert report("inspect", tmp_path / "out")["experts"] < facts["experts"]
    assert report("eval", tmp_path / "out", *one_token, "--reference", model)["kl_max"] < 1e-9


def test_chance_follows_its_seed(headrace, text, tmp_path):
    def pruned(seed):
        args = ["--keep", 4, "--rank", "chance", "--seed", seed, "-o", tmp_path / "out", "--force"]
        headrace("prune", MOE, *text, *args)
        return (tmp_path / "out").read_bytes()

    assert pruned(1) == pruned(1) != pruned(2)


# ---- Healing


def test_healing_is_numpys_best_ridge(headrace, report, text, dump, tmp_path):
    headrace("prune", MOE, *text, "--keep", 4, "-o", tmp_path / "plain")
    outcome = report("prune", MOE, *text, "--keep", 4, "--heal", "-o", tmp_path / "healed")
    plain, healed = floats_of(tmp_path / "plain"), floats_of(tmp_path / "healed")
    held, gains = np.arange(TOKENS) // CHUNK % 5 == 2, []
    for layer, x in enumerate(dump["input"]):
        a = (dump["shared_gate"][layer] * dump["shared_hidden"][layer]).astype(np.float64)
        r = dump["output"][layer] - routed_output(plain, layer, x)
        squares, crosses = a[~held].T @ a[~held], a[~held].T @ r[~held]
        unit = np.eye(SHARED) * squares.trace() / SHARED
        fits = [
            np.linalg.solve(squares + ridge * unit, crosses) for ridge in np.logspace(-4, 2, 25)
        ]
        name = f"blk.{layer}.ffn_down_shexp.weight"
        fits.append((healed.pop(name) - plain.pop(name)).T)
        left = [np.square(r - a @ fit)[held].sum() / np.square(r[held]).sum() for fit in fits]
        assert 1 - left[-1] == pytest.approx(1 - min(left), rel=0.05)
        gains.append(1 - left[-1])
    assert outcome["healed_layers"] == LAYERS
    assert outcome["healing_gain"] == pytest.approx(np.mean(gains), rel=1e-3)
    assert all(np.array_equal(healed[name], values) for name, values in plain.items())


@pytest.mark.parametrize("how", ["prune --keep 4", "quantize --type Q4_0"])
def test_healing_lowers_kl_on_unseen_text(headrace, report, text, tmp_path, how):
    command, *args = how.split()
    unseen = write_text(tmp_path / "unseen.txt", 2)

    def kl(*more):
        headrace(command, MOE, *args, *text, *more, "-o", tmp_path / "out", "--force")
        return report("eval", tmp_path / "out", *unseen, "--reference", MOE)["kl_mean"]

    assert kl("--heal") < kl()


def test_a_fit_that_cannot_help_is_dropped(report, text, tmp_path):
    outcome = report("prune", MOE, *text, "--keep", EXPERTS, "--heal", "-o", tmp_path / "out")
    assert outcome["healed_layers"] == 0
    after = tensors_of(tmp_path / "out")
    assert all(
        after[name].data.tobytes() == t.data.tobytes() for name, t in tensors_of(MOE).items()
    )


# ---- Bad input


@pytest.mark.parametrize(
    ("verb", "model", "more", "status", "cause"),
    [
        ("prune", MOE, "--keep 2", 2, "below the model's top-k"),
        ("prune", MOE, "--keep 8", 2, "more experts than a layer has"),
        ("prune", MOE, "", 2, "--keep N"),
        ("prune", MOE, "--keep 4 --rank best", 2, "--rank"),
        ("prune", DENSE, "--keep 4", 1, "dense model"),
        ("prune", GRANITE, "--keep 4 --heal", 1, "no shared expert"),
        ("prune", MOE, "--keep 4 --heal -n 5", 2, "healing needs at least"),
        ("prune", MOE, "--keep 4 -f -", 1, "is empty"),
        ("quantize", GRANITE, "--type Q4_0 --heal", 1, "no shared expert"),
        ("imatrix", MOE, "-f -", 1, "is empty"),
        ("imatrix", MOE, "--mem 8M", 1, "--mem"),
    ],
)
def test_refusals(headrace, text, tmp_path, verb, model, more, status, cause):
    args = [*text, *more.split(), "-o", tmp_path / "out"]
    done = headrace(verb, model, *args, stdin="\ufeff \r\n", status=status)
    assert re.fullmatch(r"headrace: .+\n", done.stderr)
    assert cause in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", ["imatrix", "prune --keep 4"])
def test_nothing_is_replaced_unasked(headrace, tmp_path, how):
    model, words, old = tmp_path / "model.gguf", tmp_path / "text", tmp_path / "old"
    files = {model: MOE.read_bytes(), words: b"a river", old: b"old"}
    for path, content in files.items():
        path.write_bytes(content)
    args = [*how.split(), model, "-f", words, "-o"]
    assert "--force" in headrace(*args, old, status=1).stderr
    assert "is an input" in headrace(*args, model, "--force", status=1).stderr
    assert "is an input" in headrace(*args, words, "--force", status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    headrace(*args, old, "--force")
    assert old.read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("how", ["imatrix", "prune --keep 4"])
def test_nan_weights_are_refused(headrace, text, tmp_path, how):
    model = tmp_path / "model.gguf"
    model.write_bytes(MOE.read_bytes())
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model, "r+").tensors}
    tensors["blk.2.ffn_up_shexp.weight"].data.view(np.uint8).flat[:4] = 0xFF
    done = headrace(*how.split(), model, *text, "-o", tmp_path / "out", status=1)
    assert "NaN or infinity, first in layer 2" in done.stderr
    assert list(tmp_path.iterdir()) == [model]
