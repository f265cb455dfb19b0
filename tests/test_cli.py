"""The command line: flags, input, output and reports. test_models.py checks the arithmetic."""

import codecs
import json
import os
import re
import select
import shutil
import signal
import subprocess
import termios
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

MODELS = Path(__file__).parent / "fixtures" / "models"
MOE = MODELS / "qwen3_5_moe" / "hf"
DENSE = MODELS / "llama" / "hf"
TOKENIZER = Tokenizer.from_file(str(MOE / "tokenizer.json"))
VOCABULARY = 271
STOP = TOKENIZER.token_to_id("<|im_end|>")
TEXT = "the rain\nin Málaga 🌧\n"
UNIFORM = ["--temp", 1000, "--top-k", 0, "--top-p", 1, "--min-p", 0, "--seed", 1]
SHARED_FIELDS = {
    *("prefill_tok_s", "decode_tok_s", "peak_rss_bytes", "kv_bytes", "disk_bytes"),
    *("expert_hits", "expert_misses", "drafted", "accepted", "device", "isa"),
}


@pytest.fixture
def report(headrace):
    return lambda *args, **options: json.loads(headrace(*args, "--json", **options).stdout)


@pytest.fixture
def refusal(headrace):
    """Runs a command that must fail with one line and no result, and returns the line."""

    def run(*args, status=1, **options):
        done = headrace(*args, status=status, **options)
        assert done.stdout == ""
        assert re.fullmatch(r"headrace: [^\x00-\x1f]+\n", done.stderr), done.stderr
        return done.stderr

    return run


def ids_of(done):
    return [int(word) for word in done.stdout.split()]


# ---- Flags


@pytest.mark.parametrize("name", ["run", "chat", "inspect", "bench", "eval", "tokenize", "pull"])
def test_help_and_reference_list_every_flag(headrace, name):
    assert f"  {name} " in headrace("--help").stdout
    text = headrace(name, "--help").stdout
    assert text == headrace("help", name).stdout
    assert ("--temp" in text) == (name in ("run", "chat"))
    assert max(map(len, text.splitlines())) <= 80
    reference = (Path(__file__).parent.parent / "docs" / "cli.md").read_text()
    assert set(re.findall(r"--[a-z-]+", text)) <= set(re.findall(r"--[a-z-]+", reference))


def test_version_and_no_arguments(headrace):
    assert re.fullmatch(r"headrace \d+\.\d+\.\d+\n", headrace("--version").stdout)
    assert "Usage" in headrace(status=2).stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rnu M", "did you mean 'run'"),
        ("run", "MODEL is missing"),
        ("run M hello", "unexpected 'hello'"),
        ("run M --treads 2", "did you mean --threads"),
        ("run M --temperature=1", "did you mean --temp?"),
        ("run M --top_k 1", "did you mean --top-k"),
        ("run M --depth 1", "run has no flag --depth"),
        ("run M -p", "-p needs a value"),
        ("run M --json=1", "takes no value"),
        ("run M -n -1", "whole number"),
        ("run M -n 4294967296", "whole number"),
        ("run M --seed 99999999999999999999", "whole number"),
        ("run M --temp nan", "a number"),
        ("run M --temp 0,7", "a number"),
        ("run M --draft-max 0", "--draft-max"),
        ("run M -p a -f b", "not both"),
        ("run M -p a --think --no-think", "not both"),
        ("run M -p a --raw --system b", "leave out --raw"),
        ("run M", "the prompt is empty"),
        ("run M --raw", "the prompt is empty"),
        ("run M -p a --top-p 1.5", "top-p"),
        ("run M -p a --temp -1", "temperature"),
        ("run M -p a --kv f7", "f7"),
        ("run M -p a --isa mmx", "mmx"),
        ("run M -p a --reader tape", "tape"),
        ("run M -p a --device abacus", "abacus"),
        ("tokenize M -p a --system b", "add --chat"),
        ("bench M --reps 0", "from 1"),
        ("bench M --prompt 0 --gen 0", "both 0"),
        ("eval M", "--tokens"),
        ("eval M -f a --logits-ref b --reference c", "not both"),
    ],
)
def test_wrong_usage(refusal, line, cause):
    assert cause in refusal(*(MOE if word == "M" else word for word in line.split()), status=2)


@pytest.mark.parametrize(
    ("text", "mib"), [("512M", 512), ("1G", 1024), ("1GiB", 1024), ("1.5gb", 1536), ("1 G", 1024)]
)
def test_sizes_are_powers_of_1024(report, text, mib):
    assert report("inspect", MOE, f"--mem={text}")["budget_bytes"] == mib << 20


@pytest.mark.parametrize(
    "text", ["", "G", "0", "-1G", "6X", "6GG", "1e9", "0x10M", "1,5G", "9e99T"]
)
def test_malformed_sizes(refusal, text):
    assert "a size" in refusal("inspect", MOE, "--mem", text, status=2)


# ---- Text in


def test_tokenize_prints_the_references_ids(headrace, report):
    expected = TOKENIZER.encode(TEXT).ids
    assert headrace("tokenize", MOE, "-p", TEXT).stdout == " ".join(map(str, expected)) + "\n"
    assert report("tokenize", MOE, stdin=TEXT) == {"tokens": expected}
    assert headrace("tokenize", MOE, "-p", "").stdout == "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_ends_make_no_difference(headrace, tmp_path, encoding):
    path = tmp_path / "text"
    path.write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n")).encode(encoding))
    assert ids_of(headrace("tokenize", MOE, "-f", path)) == TOKENIZER.encode(TEXT).ids


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param("a\ncafé\n".encode("latin-1"), "0xe9 in line 2", id="latin-1"),
        pytest.param("ab".encode("utf-16-le"), "not UTF-8", id="UTF-16 with no mark"),
        pytest.param(codecs.BOM_UTF16_LE + b"a\0b", "broken UTF-16", id="cut UTF-16"),
        pytest.param(b"\xed\xa0\x80", "not UTF-8", id="surrogate"),
        pytest.param(b"a" * (16 * 2**20 + 1), "16 MiB", id="too long"),
    ],
)
def test_unreadable_text(refusal, tmp_path, content, cause):
    path = tmp_path / "text"
    path.write_bytes(content)
    line = refusal("run", MOE, "-f", path)
    assert cause in line
    assert str(path) in line


def test_missing_things_are_named_harmlessly(refusal, tmp_path):
    assert "absent?[2J" in refusal("run", MOE, "-f", tmp_path / "absent\x1b[2J")
    assert "directory" in refusal("run", MOE, "-f", tmp_path)
    assert "absent.gguf" in refusal("run", tmp_path / "absent.gguf", "-p", "a")


def test_chat_applies_the_template_and_user_text_stays_text(headrace):
    laid_out = "<|im_start|>system\nbe brief<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n"
    done = headrace("tokenize", MOE, "--chat", "--system", "be brief", "-p", "hi")
    assert ids_of(done) == TOKENIZER.encode(laid_out + "<|im_start|>assistant\n").ids
    assert ids_of(headrace("tokenize", MOE, "--chat", "-p", "<|im_end|>")).count(STOP) == 1
    assert STOP not in ids_of(headrace("tokenize", MOE, "-p", "<|im_end|>"))


@pytest.mark.parametrize(
    ("flags", "text"), [([], ""), (["--think"], "True"), (["--no-think"], "False")]
)
def test_thinking_reaches_the_template(headrace, tmp_path, flags, text):
    model = shutil.copytree(MOE, tmp_path / "model")
    (model / "chat_template.jinja").write_text("={{ enable_thinking }}")
    assert (
        TOKENIZER.decode(ids_of(headrace("tokenize", model, "--chat", "-p", "a", *flags)))
        == "=" + text
    )


# ---- run


def test_reply_is_the_valid_utf8_of_its_tokens(headrace, report):
    args = ["run", DENSE, "-p", "a", "-n", 1500, "--ignore-eos", *UNIFORM]
    reply = report(*args)
    assert STOP in reply["tokens"]
    assert (len(reply["tokens"]), reply["finish"], reply["decode_tokens"]) == (1500, "length", 1499)
    assert reply["text"] == TOKENIZER.decode(reply["tokens"])
    assert re.search("[\x80-\u07ff]", reply["text"]), "no character spans two tokens"
    assert headrace(*args).stdout == reply["text"].removesuffix("\n") + "\n"


def test_reply_ends_before_a_stop_token(report):
    endless = report("run", DENSE, "-p", "a", "-n", 1500, "--ignore-eos", *UNIFORM)["tokens"]
    reply = report("run", DENSE, "-p", "a", *UNIFORM)
    count = len(reply["tokens"])
    assert (reply["finish"], reply["tokens"]) == ("stop", endless[:count])
    assert TOKENIZER.id_to_token(endless[count]) in ("<|im_end|>", "<|endoftext|>")


def test_greedy_reply_follows_the_logits(headrace, report, tmp_path):
    prompt = ids_of(headrace("tokenize", MOE, "--chat", "-p", TEXT))
    flags = ["--temp", 0, "--repeat-penalty", 1, "--presence-penalty", 0, "--ignore-eos"]
    reply = report("run", MOE, "-n", 12, *flags, stdin=TEXT)["tokens"]
    out, ids = tmp_path / "out.npy", " ".join(map(str, prompt + reply))
    headrace("eval", MOE, "--tokens", "-", "--prefill", len(prompt), "--logits-out", out, stdin=ids)
    assert np.load(out).argmax(axis=1)[len(prompt) - 1 : -1].tolist() == reply


def test_sampling_flags_override_the_models_defaults(report):
    def tokens(*flags):
        return report("run", MOE, "-p", "a", "-n", 60, "--ignore-eos", *flags)["tokens"]

    greedy = tokens("--temp", 0)
    assert len(set(greedy)) < 60
    for narrow in (["--top-k", 1], ["--top-p", 1e-6], ["--min-p", 1]):
        assert tokens(*UNIFORM, "--temp", 2, *narrow) == greedy
    for penalty in ("--repeat-penalty", "--presence-penalty", "--frequency-penalty"):
        assert len(set(tokens("--temp", 0, penalty, 100))) == 60
    assert len(set(tokens("--temp", 0, "--presence-penalty", 100, "--penalty-window", 1))) < 60


def test_reported_seed_repeats_the_reply(report):
    args = ["run", MOE, "-p", "a", "-n", 20, "--ignore-eos", "--temp", 5]
    first, second = report(*args), report(*args)
    assert first["tokens"] != second["tokens"]
    assert report(*args, "--seed", first["seed"])["tokens"] == first["tokens"]


def test_context_limits_prompt_and_reply(headrace, refusal):
    args = ["run", MOE, "--raw", "--ctx", 32, "--ignore-eos", "--json", "-p"]
    for length in (20, 32):
        done = headrace(*args, "x" * length)
        assert len(json.loads(done.stdout)["tokens"]) == 33 - length
        assert "context of 32 tokens is full" in done.stderr
    assert "has 33 tokens, but the context holds 32" in refusal(*args, "x" * 33)


def test_no_tokens_asked_for(report):
    reply = report("run", MOE, "-p", "a", "-n", 0)
    assert (reply["text"], reply["tokens"], reply["decode_tok_s"]) == ("", [], 0)


def test_stats_and_json_tell_the_same(headrace):
    done = headrace(
        "run", MOE, "-p", "a", "-n", 9, "--ignore-eos", "--stats", "--json", "--draft=auto"
    )
    reply = json.loads(done.stdout)
    assert reply.keys() >= SHARED_FIELDS
    assert reply["decode_tok_s"] == pytest.approx(8 / reply["decode_seconds"])
    assert reply["load_seconds"] + reply["prefill_seconds"] < reply["first_token_seconds"]
    assert 0 < sum(reply["decode_phase_ms"].values()) <= 1000 / reply["decode_tok_s"]
    assert min(reply["kv_bytes"], reply["peak_rss_bytes"]) > 0
    assert f"{reply['decode_tok_s']:.2f} tok/s" in done.stderr
    for name in ("disk", "sampling", *reply["decode_phase_ms"]):
        assert f"\n  {name} " in done.stderr


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_lost_output_is_an_error(command, redirection, flags):
    args = [*command, "run", DENSE, "-p", "a", "-n", "9", "--ignore-eos", *flags]
    done = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *args], capture_output=True)
    assert done.returncode == 1
    assert b"cannot write to standard output" in done.stderr


def test_closed_pipe_ends_the_run(command):
    reading, writing = os.pipe()
    os.close(reading)
    args = [*command, "run", DENSE, "-p", "a", "--ignore-eos"]
    done = subprocess.run(args, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


# ---- On a terminal


class Terminal:
    """Runs the program in the foreground of a pseudo-terminal."""

    def __init__(self, command, *args):
        self.screen, line = os.openpty()
        self.modes = termios.tcgetattr(line)
        self.shown = b""
        self.process = subprocess.Popen(
            [*command, *map(str, args)],
            env=os.environ | {"TERM": "xterm"},
            preexec_fn=lambda: (os.login_tty(line), signal.signal(signal.SIGINT, signal.SIG_DFL)),
        )
        os.close(line)

    def read(self, until=None):
        while until is None or until not in self.shown:
            try:
                self.shown += os.read(self.screen, 65536)
            except OSError:  # the program has ended
                assert until is None, self.shown
                break

    def finish(self):
        self.read()
        assert termios.tcgetattr(self.screen) == self.modes
        os.close(self.screen)
        return self.process.wait()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_reply_cannot_control_a_terminal(command, report, flags):
    args = ["run", DENSE, "-p", "a", "-n", 1500, "--ignore-eos", *UNIFORM]
    assert "\x1b" in report(*args)["text"]
    terminal = Terminal(command, *args, *flags)
    assert terminal.finish() == 0
    reply = terminal.shown.decode().replace("\r\n", "\n").rpartition("\r\x1b[K")[2]
    assert len(reply) > 1000
    assert not re.search("[\x00-\x08\x0b-\x1f\x80-\x9f]", reply)
    assert flags or "\x7f" not in reply  # JSON keeps DEL, which terminals ignore


def test_ctrl_c_clears_the_bar_and_the_unfinished_file(command, tmp_path):
    ids, rows = tmp_path / "ids", tmp_path / "rows.npy"
    ids.write_text("1 " * 2000)
    os.mkfifo(rows)  # fed slowly, to make the work long on any machine
    args = ["eval", DENSE, "--tokens", ids, "--logits-ref", rows, "--logits-out", tmp_path / "out"]
    terminal = Terminal(command, *args, "--prefill", 0)
    with rows.open("wb", buffering=0) as pipe:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2000, VOCABULARY)}
        np.lib.format.write_array_header_1_0(pipe, header)
        while not select.select([terminal.screen], [], [], 0.1)[0]:
            pipe.write(bytes(4 * VOCABULARY))
        terminal.read(until=b"left")
        assert len(list(tmp_path.iterdir())) == 3
        os.write(terminal.screen, b"\x03")
        assert terminal.finish() == -signal.SIGINT
    assert terminal.shown.replace(b"^C", b"").endswith(b"\r\x1b[K")
    assert b"\x1b[?25l" not in terminal.shown, "the cursor was hidden"
    assert set(tmp_path.iterdir()) == {ids, rows}


# ---- eval


@pytest.fixture(scope="module")
def scored(headrace, tmp_path_factory):
    """Some ids, the file that holds them, and the model's logits."""
    folder = tmp_path_factory.mktemp("scored")
    ids = np.random.default_rng(1).integers(VOCABULARY, size=40)
    (folder / "ids").write_text(" \t\r\n".join(map(str, ids)))
    headrace("eval", MOE, "--tokens", folder / "ids", "--logits-out", folder / "out.npy")
    assert {path.name for path in folder.iterdir()} == {"ids", "out.npy"}
    return ids, folder / "ids", np.load(folder / "out.npy")


def log_softmax(logits):
    wide = logits.astype(np.float64)
    return wide - np.logaddexp.reduce(wide, axis=1, keepdims=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_scores_equal_numpys(report, scored, tmp_path, version):
    ids, path, logits = scored
    assert (logits.dtype, logits.shape) == (np.float32, (40, VOCABULARY))
    reference = logits + np.random.default_rng(2).normal(size=logits.shape).astype(np.float32)
    reference[:, 7] = -np.inf
    with (tmp_path / "ref.npy").open("wb") as file:
        np.lib.format.write_array(file, reference, version)
    scores = report("eval", MOE, "--tokens", path, "--logits-ref", tmp_path / "ref.npy")
    ours, theirs = log_softmax(logits), log_softmax(reference)
    kl = np.delete(np.exp(theirs), 7, axis=1) * np.delete(theirs - ours, 7, axis=1)
    expected = {
        "ppl": np.exp(-ours[np.arange(39), ids[1:]].mean()),
        "kl_mean": kl.sum(axis=1).mean(),
        "kl_median": np.median(kl.sum(axis=1)),
        "kl_p90": np.quantile(kl.sum(axis=1), 0.9),
        "top1": np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1)),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-9)
    assert scores.keys() >= SHARED_FIELDS


def test_reference_model_equals_its_saved_logits(report, scored, tmp_path):
    args, saved = ["--tokens", scored[1], "--prefill", 25], tmp_path / "saved.npy"
    report("eval", DENSE, *args, "--logits-out", saved)
    from_file = report("eval", MOE, *args, "--logits-ref", saved)
    direct = report("eval", MOE, *args, "--reference", DENSE, env={"TMPDIR": tmp_path})
    assert direct["kl_mean"] == from_file["kl_mean"] > 0
    assert (direct["prefill_tokens"], direct["decode_tokens"]) == (25, 15)
    assert list(tmp_path.iterdir()) == [saved]


def test_text_is_scored_as_its_ids(headrace, report):
    ids = " ".join(map(str, TOKENIZER.encode(TEXT).ids[:9]))
    expected = report("eval", MOE, "--tokens", "-", stdin=ids)["ppl"]
    shown = headrace("eval", MOE, "-f", "-", "-n", 9, stdin=TEXT).stdout.split()
    assert shown[:5] == ["ids", "9", "ppl", f"{expected:.7g}", "ppl_se"]
    assert report("eval", MOE, "--tokens", "-", "--prefill", 0, stdin="5")["ppl"] is None


def test_ids_need_no_tokenizer(headrace, refusal, scored, tmp_path):
    model = shutil.copytree(MOE, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    headrace("eval", model, "--tokens", scored[1])
    headrace("bench", model, "--prompt", 4, "--gen", 2)
    assert "tokenizer" in refusal("run", model, "-p", "a")


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ("1 271", "id 271 is outside"),
        ("1 18446744073709551617", "is outside"),
        ("1 -2", "'-2' is not"),
        ("1,2", "'1,2' is not"),
        (" \n", "no tokens"),
        pytest.param("1 " * 2049, "context holds 2048", id="too many"),
    ],
)
def test_bad_ids(refusal, ids, cause):
    assert cause in refusal("eval", MOE, "--tokens", "-", stdin=ids)


@pytest.mark.parametrize(
    ("change", "kept_bytes", "cause"),
    [
        (lambda logits: logits[1:], None, "shape [39,271], not [40,271]"),
        (lambda logits: logits[None], None, "shape [1,40,271]"),
        (lambda logits: logits.astype(np.float64), None, "float32"),
        (lambda logits: logits.astype(">f4"), None, "float32"),
        (np.asfortranarray, None, "by column"),
        (lambda logits: np.where(np.arange(VOCABULARY) == 9, np.nan, logits), None, "NaN"),
        (np.copy, -1, "cut short"),
        (np.copy, 50, "not a .npy"),
        (np.copy, 0, "not a .npy"),
    ],
)
def test_bad_reference_leaves_the_old_output(refusal, scored, tmp_path, change, kept_bytes, cause):
    reference, out = tmp_path / "ref.npy", tmp_path / "out.npy"
    np.save(reference, change(scored[2]))
    reference.write_bytes(reference.read_bytes()[:kept_bytes])
    out.write_text("old")
    args = ["--tokens", scored[1], "--logits-ref", reference, "--logits-out", out]
    assert cause in refusal("eval", MOE, *args)
    assert (out.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)


# ---- bench and inspect


@pytest.mark.parametrize(
    ("prompt", "gen", "depth", "parallel"), [(9, 5, 0, 1), (0, 5, 0, 1), (9, 0, 7, 1), (0, 5, 7, 3)]
)
def test_bench_counts_what_it_was_asked_for(report, prompt, gen, depth, parallel):
    flags = ["--prompt", prompt, "--gen", gen, "--depth", depth, "--parallel", parallel]
    result = report("bench", MOE, *flags, "--reps", 4, "--ctx", 16)
    assert result.keys() >= SHARED_FIELDS
    for name, tokens in (("prefill", prompt), ("decode", gen)):
        assert result[f"{name}_tokens"] == 4 * tokens * parallel
        assert result[f"{name}_tok_s"] == pytest.approx(np.median(result[f"{name}_tok_s_reps"]))
        assert (result[f"{name}_tok_s"] > 0) == (tokens > 0)


def test_bench_for_people(headrace, refusal):
    assert re.search(r"decode +3 tokens +[\d.]+ tok/s", headrace("bench", MOE, "--gen", 3).stdout)
    assert "2640 tokens" in refusal("bench", MOE, "--depth", 2000)


def test_inspect(headrace, report):
    facts = report("inspect", MOE, "--ctx", 100, "--threads", 3, "--kv", "f32")
    expected = {"layers": 4, "experts": 7, "experts_used": 3, "vocabulary": VOCABULARY}
    assert facts.items() >= (expected | {"context": 100, "threads": 3, "kv": "f32"}).items()
    assert facts["limit_tok_s"] == pytest.approx(facts["ram_bytes_s"] / facts["token_bytes"])
    assert 0 < facts["expected_tok_s"] <= facts["limit_tok_s"] and facts["expected_hit_rate"] == 1
    text = headrace("inspect", MOE).stdout
    for part in ("3 of 7 a token", "every weight fits", "upper limit", *facts["types"]):
        assert part in text
