"""Look-ahead, profiles, packs, traces and the routing bias, through the command line."""

import json
import re
import shutil
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

MODELS = Path(__file__).parent / "fixtures" / "models"
MOE = MODELS / "qwen3_5_moe" / "model.gguf"
TEXT = "The mill stood by the river, and the race fed its wheel.\n" * 3
PARTS = "gate", "up", "down"


@pytest.fixture
def report(headrace):
    return lambda *args: json.loads(headrace(*args, "--json").stdout)


@pytest.fixture
def refusal(headrace):
    def run(*args, status=1):
        done = headrace(*args, status=status)
        assert re.fullmatch(r"headrace: [^\n]+\n", done.stderr), done.stderr
        return done.stderr

    return run


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def evaluate(report, text, tmp_path):
    """Returns the logits' bytes and the report of 20 tokens of prompt and 20 of decode."""

    def run(model, *options):
        out = tmp_path / "logits.npy"
        words = "-f", text, "-n", 40, "--prefill", 20, "--ctx", 64, "--threads", 1
        found = report("eval", model, *words, "--logits-out", out, *options)
        return out.read_bytes(), found

    return run


@pytest.fixture(scope="module")
def streamed(headrace, make_model):
    """The words for a model, and a budget that holds about a third of its experts. The bias sways
    no route, but makes the plan the same in every run."""
    model = make_model("--format", "gguf")
    steady = "--route-bias", 1e-30
    words = "--ctx", 64, "--threads", 1, *steady, "--json"
    plan = json.loads(headrace("inspect", model, *words).stdout)
    return model, *steady, "--mem", plan["least_budget_bytes"] + plan["expert_bytes"] // 6


# ---- Look-ahead, eviction and traces


def test_look_ahead_and_eviction_change_no_bit(evaluate, streamed):
    exact, off = evaluate(*streamed, "--look-ahead", "off")
    assert off["decode_expert_misses"] > 0 == off["decode_expert_guesses"]
    assert evaluate(*streamed, "--look-ahead", "auto")[0] == exact  # its guesses follow the clock
    for policy in "learn", "lru":
        logits, found = evaluate(*streamed, "--look-ahead", "on", "--evict", policy)
        assert logits == exact
        assert found["decode_good_guesses"] > found["decode_expert_guesses"] / 3


def test_a_trace_holds_every_choice_and_replays(evaluate, streamed, refusal, command, tmp_path):
    path = tmp_path / "trace"
    _, found = evaluate(*streamed, "--trace", path)
    heading, *lines = (line.split() for line in path.read_text().splitlines())
    assert heading == ["headrace-trace", "1", "4", "32", "4"]
    assert [(int(line[0]), int(line[1])) for line in lines] == [
        (layer, rows) for rows in [20] + [1] * 20 for layer in range(4)
    ]
    assert sum(int(line[2]) for line in lines) == found["expert_hits"] + found["expert_misses"]
    for _, rows, _, *choices in lines:
        assert sum(int(choice.split(":")[1]) for choice in choices) == 4 * int(rows)
    assert "File exists" in refusal("run", MOE, "--raw", "-p", "a", "--trace", path)

    replay = [*command[:-1], Path(command[-1]).with_name("bench_replay"), path, "25"]
    row = subprocess.run(replay, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    *others, optimum = map(float, re.findall(r"([\d.]+)%", row)[1:])
    assert 0 < min(others) <= max(others) < optimum < 100


# ---- Routing bias


def test_a_bias_saves_misses_and_is_repeatable(evaluate, streamed):
    exact, plain = evaluate(*streamed)
    assert exact == evaluate(streamed[0])[0]
    bias = "--route-bias", 4, "--route-top", 1
    biased, found = evaluate(*streamed, *bias)
    assert biased != exact
    assert found["decode_expert_misses"] < 0.7 * plain["decode_expert_misses"]
    for look_ahead in "off", "on":
        assert evaluate(*streamed, *bias, "--look-ahead", look_ahead)[0] == biased


def test_a_bias_is_repeatable_with_the_other_reader(evaluate, streamed, pread):
    bias = *streamed, "--route-bias", 4, "--route-top", 1
    assert evaluate(*bias, *pread)[0] == evaluate(*bias)[0]


def test_a_bias_changes_nothing_that_is_protected_or_resident(evaluate, streamed):
    exact, _ = evaluate(*streamed)
    assert evaluate(*streamed, "--route-bias", 4, "--route-top", 4)[0] == exact
    assert evaluate(streamed[0], "--mem", "1G", "--route-bias", 4)[0] == exact


def test_a_reference_is_not_biased(report, streamed, text):
    words = "-f", text, "-n", 20, "--prefill", 1, "--ctx", 64, "--reference", streamed[0]
    assert report("eval", *streamed, *words, "--route-bias", 4)["kl_mean"] > 0


@pytest.mark.parametrize(
    "options", ["--route-bias -1", "--route-top-bias 1", "--look-ahead maybe", "--evict all"]
)
def test_wrong_settings(refusal, options):
    assert options.split()[0] in refusal("inspect", MOE, *options.split(), status=2)


# ---- Profiles


def strp(layers, experts, pairs, version=1):
    ranks = np.full((layers, experts), -1, "<i4").tobytes()
    heading = struct.pack("<4s5I", b"STRP", version, layers, experts, len(pairs), len(pairs))
    return heading + np.array(pairs, "<u2").tobytes() + ranks


def test_a_profile_ranks_by_use_and_warms_the_cache(report, evaluate, streamed, text, tmp_path):
    path, trace = tmp_path / "profile", tmp_path / "trace"
    shown = report("profile", streamed[0], "-f", text, "-n", 40, "-o", path)
    assert shown["tokens"] == 40
    assert sum(shown["histogram"]) == pytest.approx(1)
    exact, cold = evaluate(*streamed, "--trace", trace)
    uses = np.zeros((4, 32), int)
    for layer, _, _, *choices in map(str.split, trace.read_text().splitlines()[1:]):
        for expert, rows in (map(int, choice.split(":")) for choice in choices):
            uses[int(layer), expert] += rows

    data = path.read_bytes()
    assert struct.unpack_from("<4s5I", data) == (b"STRP", 1, 4, 32, 128, 128)
    layers, experts = np.frombuffer(data, "<u2", 256, 24).reshape(128, 2).T
    assert list(uses[layers, experts]) == sorted(uses.flat, reverse=True)
    ranks = np.frombuffer(data, "<i4", offset=24 + 512).reshape(4, 32)
    assert list(ranks[layers, experts]) == list(range(128))

    logits, warm = evaluate(*streamed, "--profile", path)
    assert logits == exact
    assert warm["prefill_expert_hits"] > 0 == cold["prefill_expert_hits"]


def test_a_profile_may_repeat_stray_and_leave_out(evaluate, streamed, tmp_path):
    (tmp_path / "profile").write_bytes(strp(4, 32, [(1, 2), (1, 2), (9, 0), (0, 40)]))
    assert evaluate(*streamed, "--profile", tmp_path / "profile")[1]["prefill_expert_hits"] > 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (strp(5, 32, [(0, 0)]), "another model's"),
        (strp(4, 32, [(0, 0)], version=2), "version 2"),
        (strp(4, 32, [(0, 0)])[:-1], "cut short"),
        (strp(4, 32, [(0, 0)])[:26], "cut short"),
        (b"STRP\1", "cut short"),
        (b"some text", "not a profile"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_profiles(refusal, streamed, tmp_path, data, message):
    (tmp_path / "hot.strp").write_bytes(data)
    said = refusal("run", streamed[0], "-p", "a", "--profile", tmp_path / "hot.strp")
    assert "hot.strp" in said
    assert message in said


def test_what_profile_and_pack_refuse(refusal, text, tmp_path):
    dense, out = MODELS / "llama" / "model.gguf", tmp_path / "out"
    assert "dense" in refusal("profile", dense, "-f", text, "-o", out)
    assert "dense" in refusal("pack", dense, "-o", out)
    assert not out.exists()
    model = shutil.copy(MOE, tmp_path)
    for words in ("profile", model, "-f", text), ("pack", model):
        assert "--force" in refusal(*words, "-o", model)
        assert "is an input" in refusal(*words, "-o", model, "--force")
    assert Path(model).read_bytes() == MOE.read_bytes()


# ---- Packs


def strx(model, companion_bytes):
    """A pack as Strata lays it out, here with nothing aligned."""
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model).tensors}
    layers = [
        [tensors[f"blk.{layer}.ffn_{part}_exps.weight"] for part in PARTS]
        for layer in range(sum(name.endswith("down_exps.weight") for name in tensors))
    ]
    experts = len(layers[0][0])
    heading = struct.pack("<4s3IQ40x", b"STRX", 1, len(layers), experts, companion_bytes)
    body = b""
    for parts in layers:
        sizes = (part[0].nbytes for part in parts)
        heading += struct.pack("<4Q", 64 + 32 * len(layers) + len(body), *sizes)
        body += b"".join(part[expert].tobytes() for expert in range(experts) for part in parts)
    return heading + body


def dense_only(model, path):
    """Writes the model with its experts last, and cuts it where they begin."""
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in sorted(reader.tensors, key=lambda tensor: "_exps" in tensor.name):
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    end = min(t.data_offset for t in gguf.GGUFReader(path).tensors if "_exps" in t.name)
    path.write_bytes(path.read_bytes()[:end])
    return end


@pytest.mark.parametrize(
    "name", ["qwen3_moe/model-00002-of-00003.gguf", "qwen3_5_moe/hf", "mlx_mixed/mlx"]
)
def test_a_pack_of_any_format_changes_no_bit(headrace, evaluate, tmp_path, name):
    headrace("pack", MODELS / name, "-o", tmp_path / "pack")
    logits, packed = evaluate(MODELS / name, "--pack", tmp_path / "pack")
    exact, plain = evaluate(MODELS / name)
    assert logits == exact
    assert packed["disk_bytes"] < plain["disk_bytes"]  # fewer reads to round out to sectors


def test_our_pack_is_stratas_and_is_found(headrace, report, evaluate, streamed, tmp_path):
    model, ours = tmp_path / "model.gguf", tmp_path / "model.gguf.experts"
    model.symlink_to(streamed[0])
    for _ in range(2):
        headrace("pack", model, "-o", ours, "--force")
    data, theirs = ours.read_bytes(), strx(model, model.stat().st_size)
    assert data[:64] == theirs[:64]
    for row in range(64, 64 + 4 * 32, 32):
        (at, *sizes), (their_at, *their_sizes) = (
            struct.unpack_from("<4Q", pack, row) for pack in (data, theirs)
        )
        assert (at % 4096, sizes) == (0, their_sizes)
        same = data[at:][: 32 * sum(sizes)] == theirs[their_at:][: 32 * sum(sizes)]
        assert same  # apart, or a failure would print megabytes
    assert report("inspect", model)["pack"] == str(ours)
    assert evaluate(model, *streamed[1:])[0] == evaluate(*streamed)[0]


def test_a_dense_only_file_runs_with_its_pack(evaluate, refusal, tmp_path):
    model = tmp_path / "dense.gguf"
    size = dense_only(MOE, model)
    assert "--pack" in refusal("inspect", model)
    (tmp_path / "dense.gguf.experts").write_bytes(strx(MOE, size))
    assert evaluate(model)[0] == evaluate(MOE)[0]


def put(data, at, value, form="<Q"):
    return data[:at] + struct.pack(form, value) + data[at + struct.calcsize(form) :]


DAMAGE = {
    "another size": lambda pack: put(pack, 16, 12345),
    "another number": lambda pack: put(pack, 12, 3, "<I"),
    "experts are of another size": lambda pack: put(pack, 72, 64),
    "other weights": lambda pack: pack[:256] + pack[256:][::-1],
    "version 2": lambda pack: put(pack, 4, 2, "<I"),
    "not a pack": lambda pack: b"GGUF" + pack[4:],
    "cut short": lambda pack: pack[:-1],
    "cut short or": lambda pack: pack[:70],
    "corrupt": lambda pack: put(pack, 64, 2**64 - 1),
    "corrupt:": lambda pack: put(pack, 80, 2**63),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_packs(headrace, refusal, tmp_path, message):
    model = shutil.copy(MOE, tmp_path)
    (tmp_path / "model.gguf.experts").write_bytes(DAMAGE[message](strx(MOE, MOE.stat().st_size)))
    said = refusal("run", model, "--raw", "-p", "a")
    assert "model.gguf.experts" in said
    assert message in said
    headrace("run", model, "--raw", "-p", "a", "-n", 1, "--pack", "off")
