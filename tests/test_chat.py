"""headrace chat, from a script and on a terminal, and through it the reuse of real prompts.

tests/unit/runtime/prefix.c checks the cache itself.
"""

import codecs
import json
import os
import re
import select
import shutil
import signal
import subprocess
import termios
import time
from itertools import pairwise
from pathlib import Path

import pytest
from test_cli import DENSE, MOE, Terminal

SYSTEM = "Answer as a miller would. " * 14
GREEDY = ["--temp", 0, "--threads", 1]
SPEED = rb"\[\d+ tokens, [\d.]+ tok/s; read \d+ in [\d.]+ s, \d+ cached"

# Opens each reply inside reasoning, and leaves the reasoning out of past turns.
THINKING = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{{ turn.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n<think>\\n' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """The hybrid model, with markers of reasoning in its unused ids."""
    folder = shutil.copytree(MOE, tmp_path_factory.mktemp("thinker") / "hf")
    (folder / "chat_template.jinja").write_text(THINKING)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    for marker in "<think>", "</think>":
        added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": marker, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture
def turns(headrace):
    def run(model, lines, *flags):
        words = "chat", model, "--json", "--system", SYSTEM, "-n", 6, *GREEDY, *flags
        return json.loads(headrace(*words, stdin="\n".join(lines)).stdout)["turns"]

    return run


def said(turn):
    return turn["reasoning"], turn["text"]


def messages_in(path):
    return [(m["role"], m["content"]) for m in json.loads(path.read_text())["messages"]]


# ---- Reuse


@pytest.mark.parametrize("kind", ["dense", "hybrid", "thinker"])
def test_no_turn_is_read_twice(turns, thinker, kind):
    model = {"dense": DENSE, "hybrid": MOE, "thinker": thinker}[kind]
    lines = [f"Question {n}?" for n in range(20)]
    reused = turns(model, lines)
    # A snapshot stands before the last token of the reply's header, or before its "<think>\n".
    opening = {"dense": 0, "hybrid": 1, "thinker": 2}[kind]
    for before, turn in pairwise(reused):
        assert turn["cached_tokens"] >= before["prompt_tokens"] - opening
    fresh = turns(model, lines[:4], "--cache-mem", 1)
    assert list(map(said, fresh)) == list(map(said, reused[:4]))


def test_a_new_conversation_reuses_the_system_prompt(headrace, turns, thinker):
    first, retried, second = turns(thinker, ["Why?", "/retry", "/clear", "How?"])
    assert retried["cached_tokens"] == first["prompt_tokens"] - 2
    assert said(retried) == said(first)
    ids = headrace("tokenize", thinker, "--chat", "--system", SYSTEM, "-p", "How?").stdout.split()
    assert second["cached_tokens"] == ids.index(ids[0], 1) + 1  # to the user's <|im_start|>


def test_the_directory_serves_only_the_same_model_and_settings(turns, tmp_path):
    model = shutil.copytree(MOE, tmp_path / "model")
    flags = "--cache-dir", tmp_path / "made" / "cache"

    def cached(*more):
        return turns(model, ["Why?"], *flags, *more)[0]["cached_tokens"]

    assert cached() == 0
    assert cached("--mem", "300M", "--batch", 32) > len(SYSTEM) / 2
    for setting in ("--kv", "f32"), ("--route-bias", 1), ("--draft", "off"):
        assert cached(*setting) == 0
    config = model / "config.json"
    config.write_text(config.read_text().replace("9000.0", "9001.0"))
    assert cached() == 0
    weights = next(model.glob("*.safetensors"))
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\1")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached() == 0
    assert cached() > 0
    assert {path.stat().st_mode & 0o77 for path in flags[1].iterdir()} == {0}


def test_programs_share_a_directory_and_may_be_killed(command, turns, tmp_path):
    quota = 2 << 20
    flags = "--cache-dir", tmp_path, "--cache-quota", quota
    foreign = tmp_path / "notes.hrstate"
    foreign.write_text("mine")
    words = [*command, *map(str, ["chat", MOE, "--system", SYSTEM, "-n", 1, *GREEDY, *flags])]
    pipes = dict.fromkeys(["stdin", "stderr"], subprocess.PIPE) | {"stdout": subprocess.DEVNULL}
    programs = [subprocess.Popen(words, **pipes) for _ in range(3)]
    for number, program in enumerate(programs):
        program.stdin.write(b"".join(b"%d %d\n/clear\n" % (number, n) for n in range(500)))
        program.stdin.flush()
    for number, program in enumerate(programs):
        for _ in range(9):  # a reply's save follows its line
            assert re.match(SPEED + b"|headrace: started", program.stderr.readline())
        time.sleep(number / 1000)
        program.kill()
        program.communicate()
    assert sum(path.stat().st_size for path in tmp_path.glob("*.hrstate")) <= quota + 4
    (turn,) = turns(MOE, ["Why?"], *flags)
    assert turn["cached_tokens"] > len(SYSTEM) / 2
    assert said(turn) == said(turns(MOE, ["Why?"])[0])
    assert foreign.read_text() == "mine"


# ---- Commands


def test_the_first_reply_is_that_of_run(headrace):
    flags = MOE, "-n", 12, "--seed", 5, "--temp", 1
    first, again = json.loads(headrace("chat", *flags, "--json", stdin="Why?\n/retry").stdout)[
        "turns"
    ]
    alone = json.loads(headrace("run", *flags, "--json", "-p", "Why?").stdout)
    assert first["text"].strip() == alone["text"].strip()
    assert again["text"] != first["text"]


@pytest.mark.parametrize("kind", ["dense", "thinker"])
def test_a_saved_conversation_goes_on(turns, thinker, tmp_path, kind):
    model, path = DENSE if kind == "dense" else thinker, tmp_path / "my chat.json"
    *_, expected = turns(model, ["One\\", "two", "Wrong", "/undo", f"/save {path}", "Three"])
    assert messages_in(path)[:2] == [("system", SYSTEM), ("user", "One\ntwo")]
    assert len(messages_in(path)) == 3
    (turn,) = turns(model, [f'/load "{path}"', "Three"])
    assert said(turn) == said(expected)
    assert turn["cached_tokens"] >= expected["cached_tokens"] > len(SYSTEM) / 2

    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    (turn,) = turns(model, [f"/load {path}\r", "Three\r", ""], "--kv", "f32")
    assert (turn["prompt_tokens"], turn["cached_tokens"]) == (expected["prompt_tokens"], 0)


SAVED = '{"format": "headrace conversation", "version": %d, "messages": [%s]}'


@pytest.mark.parametrize(
    ("line", "content", "cause"),
    [
        ("/load F", None, "cannot open"),
        ("/load F", "{", "not a saved conversation"),
        ("/load F", SAVED % (2, ""), "version"),
        ("/load F", SAVED % (1, '{"role": "user"}'), "message 1"),
        ("/save F", "my thesis", "choose another name"),
        ("/save F/below", None, "cannot write"),
        ("/save", None, "/save FILE"),
        ("/retry", None, "no message"),
        ("/rerty", None, "try /retry"),
        ("\udcff", None, "not UTF-8"),
        ("long " * 100, None, "context holds 64"),
    ],
)
def test_a_script_ends_at_a_failure(headrace, tmp_path, line, content, cause):
    path = tmp_path / "file"
    if content:
        path.write_text(content)
    done = headrace("chat", MOE, "--ctx", 64, stdin=line.replace("F", str(path)), status=1)
    assert cause in done.stderr
    assert done.stderr.count("\n") == 1
    assert not content or path.read_text() == content


def test_a_cache_directory_that_cannot_be_used(headrace, tmp_path):
    (tmp_path / "file").touch()
    assert (
        "cache directory"
        in headrace("chat", MOE, "--cache-dir", tmp_path / "file", status=1).stderr
    )


# ---- On a terminal


class Chat(Terminal):
    def __init__(self, command, model, *flags):
        super().__init__(command, "chat", model, *GREEDY, *flags)
        self.wait_for_prompt(b"")

    def wait_for(self, pattern):
        """Returns what was shown up to the pattern, and forgets it."""
        while not (found := re.search(pattern, self.shown)):
            assert select.select([self.screen], [], [], 120)[0], self.shown
            self.shown += os.read(self.screen, 65536)
        text, self.shown = self.shown[: found.end()], self.shown[found.end() :]
        return text

    def wait_for_keys(self):
        """libedit takes the terminal after it prints the prompt, and sees Ctrl-C only in a read."""
        status = Path(f"/proc/{self.process.pid}/stat")
        while termios.tcgetattr(self.screen) == self.modes or ") S " not in status.read_text():
            assert self.process.poll() is None
            time.sleep(0.001)

    def wait_for_prompt(self, after):
        text = self.wait_for(after + rb"[^>]*> ")
        self.wait_for_keys()
        return text

    def type(self, keys, until=SPEED):
        os.write(self.screen, keys.encode())
        return self.wait_for_prompt(until)


def test_editing_history_and_several_lines(command, tmp_path):
    chat = Chat(command, MOE, "-n", 2)
    chat.type("ivér\x01r\r")  # Ctrl-A
    chat.type("\x1b[A\x7f\x7fers\r")  # Up, Backspace
    chat.type("one\\\rtwo\x1b\rthree\r")  # a backslash, Alt-Enter
    chat.type("/* pasted */\r\tcode\r")
    os.write(chat.screen, b"never sent")
    chat.wait_for(b"sent")
    chat.wait_for_keys()
    chat.type("\x03", until=b"\n")
    chat.type("/lod\r", until=b"try /load")
    chat.type(f"/save {tmp_path}/chat\r", until=b"saved")
    os.write(chat.screen, b"\x04")
    assert chat.finish() == 0
    typed = [text for role, text in messages_in(tmp_path / "chat") if role == "user"]
    assert typed == ["rivér", "rivers", "one\ntwo\nthree", "/* pasted */\n\tcode"]


def test_history_outlives_the_run_unless_it_is_off(command, state_home, tmp_path):
    first, second = (Chat(command, DENSE, "-n", 1) for _ in range(2))
    first.type("two\\\rlinés\r")
    second.type("beside it\r")
    secret = Chat(command, DENSE, "-n", 1, "--no-history")
    secret.type("\x1b[Asecret\r")  # Up recalls nothing
    secret.type(f"/save {tmp_path}/secret\r", until=b"saved")
    later = Chat(command, DENSE, "-n", 1)
    later.type("\x1b[A\x1b[A\r")
    later.type(f"/save {tmp_path}/later\r", until=b"saved")
    for chat in first, second, secret, later:
        os.write(chat.screen, b"\x04")
        assert chat.finish() == 0
    assert messages_in(tmp_path / "secret")[0] == ("user", "secret")
    assert messages_in(tmp_path / "later")[0] == ("user", "two\nlinés")
    [kept] = (state_home / "headrace").iterdir()
    assert kept.stat().st_mode & 0o777 == 0o600 and "secret" not in kept.read_text()


def test_a_history_that_cannot_be_kept_is_only_a_note(command, state_home):
    state_home.write_text("a file in the folder's place")
    chat = Chat(command, DENSE, "-n", 1)
    assert b"will not be kept" in chat.type("one\r")
    assert b"will not be kept" not in chat.type("two\r")
    os.write(chat.screen, b"\x04")
    assert chat.finish() == 0


def test_reasoning_is_dimmed_and_ctrl_c_stops_a_reply(command, thinker, tmp_path):
    chat = Chat(command, thinker, "--ctx", 100000, "--top-k", 1)
    os.write(chat.screen, b"Why?\r")
    chat.wait_for(rb"\x1b\[2m[^\x1b]+\x1b\[22m")
    chat.type("\x03", until=SPEED + b"; stopped")
    chat.type(f"/save {tmp_path}/chat\r", until=b"saved")
    assert json.loads((tmp_path / "chat").read_text())["messages"][-1]["reasoning_content"]
    chat.process.send_signal(signal.SIGTERM)
    assert chat.finish() == -signal.SIGTERM  # and the terminal has its modes back


def test_ctrl_c_keeps_the_finished_part_of_a_prompt(command, tmp_path):
    path = tmp_path / "chat"
    path.write_text(SAVED % (1, json.dumps({"role": "user", "content": "long " * 40000})))
    chat = Chat(command, MOE, "--ctx", 250000, "--batch", 64)
    chat.type(f"/load {path}\r", until=b"loaded")
    counts = []
    for _ in range(2):
        os.write(chat.screen, b"/retry\r")
        chat.wait_for(b"reading the prompt")
        shown = chat.type("\x03", until=b"; stopped")
        counts.append([int(n) for n in re.search(rb"read (\d+) .*, (\d+) cached", shown).groups()])
    assert counts[0][0] == counts[1][1] > 0
    os.write(chat.screen, b"/quit\r")
    assert chat.finish() == 0
