"""Three servers behind the HAProxy configuration that we ship, all on the loopback."""

import http.client
import json
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from serving import HANG_SECONDS, read_event, user, wait_until

pytest_plugins = ["serving"]

CONFIG = Path(__file__).parent.parent / "packaging" / "haproxy.cfg"
HAPROXY = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "You run a mill."}

pytestmark = pytest.mark.skipif(not HAPROXY, reason="needs haproxy")


class Fleet:
    """Each replica has its own copy of the model. The proxy says which one answered."""

    def __init__(self, stack, start, model, folder):
        self.stack, self.admin, self.replicas = stack, folder / "admin", {}
        flags = "--cache-dir", folder / "cache", "--cache-delay", 0, "--parallel", 4, "--ctx", 32768
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = listener.getsockname()[1]
        changes = {
            "127.0.0.1:8080": f"fd@{listener.fileno()}",
            "/run/haproxy/admin.sock": "unix@admin",
        }
        for number, name in enumerate("abc", 8081):
            server = self.replicas[name] = start(shutil.copytree(model, folder / name), *flags)
            stack.callback(server.process.wait)
            stack.callback(server.process.kill)
            changes[f"127.0.0.1:{number}"] = f"127.0.0.1:{server.port}"
        config = CONFIG.read_text() + "    http-response set-header Replica %s\n"
        for old, new in changes.items():
            assert config.count(old) == 1
            config = config.replace(old, new)
        assert len(re.findall(r"^ *server ", config, re.MULTILINE)) == len(self.replicas)
        (folder / "haproxy.cfg").write_text(config)
        words = [HAPROXY, "-db", "-f", "haproxy.cfg"]
        proxy = subprocess.Popen(words, cwd=folder, pass_fds=[listener.fileno()])
        stack.callback(proxy.wait)
        stack.callback(proxy.kill)
        listener.close()

    def order(self, text):
        with socket.socket(socket.AF_UNIX) as admin:
            admin.connect(str(self.admin))
            admin.sendall(text.encode() + b"\n")
            return admin.makefile().read()

    def begin(self, body, path=CHAT, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=HANG_SECONDS)
        self.stack.enter_context(closing(connection))
        connection.request("POST", path, json.dumps(body), headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response

    def who_answers(self, body, path=CHAT, **headers):
        response = self.begin(body | {"max_tokens": 1}, path, **headers)
        response.read()
        return response.headers["Replica"]

    def stream(self, talk, tokens):
        body = {"messages": talk.messages, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        response = self.begin(body)
        assert read_event(response) and read_event(response)  # the second has a token
        return response


class Talk:
    def __init__(self, fleet, number):
        self.fleet = fleet
        self.messages = [SYSTEM, user(f"{number}: " + "The wheel turns. " * 5)]

    def body(self):
        options = {"max_tokens": 4, "temperature": 0, "logprobs": True, "reasoning_effort": "none"}
        return {"messages": self.messages, **options}

    def turn(self):
        response = self.fleet.begin(self.body())
        self.replica, self.answer = response.headers["Replica"], json.load(response)
        self.messages = [*self.messages, {"role": "assistant", "content": "So it does."}, user()]
        return self.replica


@pytest.fixture
def fleet(serve, hybrid_model, tmp_path):
    with ExitStack() as stack:
        yield Fleet(stack, serve, hybrid_model, tmp_path)


@pytest.fixture
def talks(fleet):
    talks = [Talk(fleet, number) for number in range(12)]
    assert {talk.turn() for talk in talks} == set(fleet.replicas)
    return talks


def ends_well(response):
    try:
        return response.read().endswith(b"data: [DONE]\n\n")
    except (http.client.IncompleteRead, ConnectionResetError):
        return False


def test_a_conversation_stays_on_one_replica(fleet, talks):
    for talk in talks:
        assert talk.replica == talk.turn()

    def parts(text, kind="text"):
        return user([{"type": kind, "text": text}])

    def said(turn):
        return [{"role": "assistant", "content": "Yes."}, user()] * turn

    ways = [
        lambda name, turn: fleet.who_answers({"messages": [user(name), *said(turn)]}),
        lambda name, turn: fleet.who_answers({"messages": [SYSTEM, parts(name), *said(turn)]}),
        lambda name, turn: fleet.who_answers({"messages": [parts(name), *said(turn)]}, "/messages"),
        lambda name, turn: fleet.who_answers(
            {"input": [parts(name, "input_text"), *said(turn)]}, "/responses"
        ),
        lambda name, turn: fleet.who_answers(
            {"input": str(turn), "prompt_cache_key": name}, "/responses"
        ),
        lambda name, turn: fleet.who_answers(
            {"messages": [user(str(turn))]}, **{"x-claude-code-session-id": name}
        ),
    ]
    for ask in ways:
        places = [{ask(f"talk {number}", turn) for turn in range(2)} for number in range(6)]
        assert all(len(each) == 1 for each in places) and len(set().union(*places)) > 1


def test_a_killed_replica_fails_only_its_running_replies(fleet, talks, serve, hybrid_model):
    homes = [talk.replica for talk in talks]
    read = [talk.answer["usage"]["prompt_tokens"] for talk in talks]
    streams = {name: fleet.stream(talks[homes.index(name)], 1500) for name in "bc"}
    streams["a"] = fleet.stream(talks[homes.index("a")], 30000)  # begins once the turns are saved
    fleet.replicas["a"].wait_for(running=1)
    fleet.replicas["a"].process.kill()

    bodies = [talk.body() for talk in talks]
    with ThreadPoolExecutor(len(talks)) as pool:
        list(pool.map(Talk.turn, talks))
    assert [name for name, stream in streams.items() if not ends_well(stream)] == ["a"]
    for talk, home, tokens in zip(talks, homes, read, strict=True):
        assert talk.replica in ("bc" if home == "a" else home)
        assert talk.answer["usage"]["prompt_tokens_details"]["cached_tokens"] > tokens - 16

    with serve(hybrid_model, "--ctx", 32768) as fresh:
        for talk, body in zip(talks, bodies, strict=True):
            assert talk.answer["choices"] == fresh.ask(CHAT, body)["choices"]


def test_a_replica_drains_by_order_or_by_a_signal(fleet, talks):
    homes = [talk.replica for talk in talks]
    streams = [fleet.stream(talks[homes.index(name)], 1500) for name in "ab"]
    assert not fleet.order("set server replicas/a state drain").strip()
    fleet.replicas["b"].process.terminate()
    assert {talk.turn() for talk in talks} == {"c"}
    assert all(map(ends_well, streams))
    assert fleet.replicas["b"].process.wait(HANG_SECONDS) == 0
    wait_until(lambda: re.search(r"^replicas,b,.*,DOWN,", fleet.order("show stat"), re.MULTILINE))

    fleet.order("set server replicas/a state ready")
    assert talks[homes.index("a")].turn() == "a"
