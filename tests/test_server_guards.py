"""Bad requests, limits, slow clients, and who may use the server."""

import http.client
import json
import random
import socket
from functools import reduce

import anthropic
import openai
import pytest
from serving import BODIES, script, user

pytest_plugins = ["serving"]

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,/9j/"}}


def complaint(path, body):
    """The message of an error, which must have its API's shape."""
    if path.startswith(MESSAGES):
        assert body["type"] == "error" and {"type", "message"} <= set(body["error"])
    else:
        assert set(body["error"]) == {"message", "type", "param", "code"}
    return body["error"]["message"]


def receive(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


@pytest.fixture(scope="module")
def strict(serve, scripted_model):
    flags = ["--max-body", "64K", "--timeout", 2, "--allow-origin", "https://a.example/"]
    with serve(scripted_model, *flags, "--allow-host", "mill.example") as running:
        yield running


@pytest.mark.parametrize("path", BODIES)
def test_bad_fields_are_refused_by_name(server, path):
    deep = reduce(lambda inner, _: [inner], range(64), [])
    for body, cause in [
        (b"", "not JSON"),
        (b'{"a": "\xff"}', "not JSON"),
        (b'{"a": "\\', "not JSON"),
        ("{}".encode("utf-16"), "not JSON"),
        (b"[]", "object"),
        ({"a": deep}, "64 levels"),
        ({"a": [[]] * 9999}, "too many"),
        ({"stream": "yes"}, "stream"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "1"}, "top_p"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"n": 0}, "n must"),
        ({"stop": [1]}, "stop"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"logit_bias": {"999999": 1}}, "biased token"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"tool_choice": "often"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool"),
        ({"response_format": {"type": "xml"}}, "format"),
        ({"response_format": {"type": "json_schema", "schema": {"$ref": "#/none"}}}, "none"),
    ]:
        body = BODIES[path] | {"stream": True} | body if isinstance(body, dict) else body
        assert cause in complaint(path, server.ask(path, body, 400))


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {}, "messages is missing"),
        (CHAT, {"messages": []}, "at least one"),
        (CHAT, {"messages": [{"role": "miller", "content": ""}]}, "role"),
        (CHAT, {"messages": [{"role": "system", "content": "a"}]}, "conversation: no question"),
        (CHAT, {"messages": [user([IMAGE])]}, "it is a text-only model"),
        (CHAT, {"messages": [user([{"type": "input_audio"}])]}, "needs input_audio"),
        (CHAT, {"messages": [user([{"type": "video_url"}])]}, "video input is not supported"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": [-1]}, "token id"),
        (COMPLETIONS, {"prompt": ["a"] * 65}, "at most"),
        (RESPONSES, {"input": "a", "previous_response_id": "b"}, "previous_response_id"),
        (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "keeps no files"),
        (MESSAGES, {"messages": [user([{"type": "image"}])]}, "needs source"),
        (f"{MESSAGES}/count_tokens", {"messages": 1}, "messages"),
        ("/detokenize", {"tokens": [1 << 40]}, "token id"),
    ],
)
def test_bad_conversations_are_refused(server, path, body, cause):
    message = complaint(path, server.ask(path, body, 400))
    assert cause in message and "--raw" not in message and "scripted" not in message


def test_any_value_in_any_place_gets_an_answer_or_a_400(server):
    tool = {"name": "f", "description": "", "parameters": {"type": "object"}}
    text, call = [{"type": "text", "text": "a"}], {"name": "f", "arguments": "{}"}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": text}
    space = {"type": "namespace", "name": "s", "tools": [{"type": "custom", "name": "g"}]}
    samples = {
        CHAT: {
            "messages": [user(text), {"role": "assistant", "tool_calls": [{"function": call}]}],
            "tools": [{"type": "function", "function": tool}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "chat_template_kwargs": {"enable_thinking": False},
        },
        COMPLETIONS: {"prompt": ["a", [1]], "echo": True, "logprobs": 1, "stop": ["b"], "n": 1},
        RESPONSES: {
            "instructions": "a",
            "input": [
                user(text),
                {"type": "reasoning", "content": text},
                {"type": "function_call", **call},
            ],
            "tools": [{"type": "function", **tool}, space],
            "reasoning": {"effort": "low"},
        },
        MESSAGES: {
            "system": text,
            "messages": [user(), {"role": "assistant", "content": [use]}, user([result])],
            "tools": [{"name": "f", "input_schema": {"type": "object"}}],
            "thinking": {"type": "enabled", "budget_tokens": 1},
        },
    }
    odd = [None, True, -1, 0.5, "", "\0é", [], [None], [[1]], {}, {"type": 1}]

    def variants(value):
        keys = (
            range(len(value))
            if isinstance(value, list)
            else value
            if isinstance(value, dict)
            else []
        )
        for key in keys:
            for other in [*odd, *variants(value[key])]:
                changed = value.copy()
                changed[key] = other
                yield changed

    rng = random.Random(7)
    for path, sample in samples.items():
        server.ask(path, sample | {"max_tokens": 2})
        for body in variants(sample):
            response = server.send(path, body | {"max_tokens": 2, "stream": rng.random() < 0.5})
            assert response.status == 200 or complaint(path, json.loads(response.body)), body
            assert response.status in (200, 400), body


def test_json_as_clients_write_it(server):
    body = b'\xef\xbb\xbf\r\n{"content": "\\ud83d\\ude00 \\ud83d \\\\ude00", "max": %d}' % 2**64
    assert bytes(server.ask("/tokenize", body)["tokens"]).decode() == "😀 \ufffd \\ude00"
    assert server.ask("/tokenize", {"content": "a" * 200_000})["count"] == 200_000


def test_a_prompt_one_token_too_long(server):
    text = "a" * (4096 - len(server.prompt(messages=[user("")])[0]))
    reply = server.ask(CHAT, {"messages": [user(text)], "max_tokens": 50})
    assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["finish_reason"]) == (
        4096,
        "length",
    )
    body = {"messages": [user(text)], "thinking": {"type": "adaptive"}, "max_tokens": 50}
    assert server.ask(MESSAGES, body)["stop_reason"] == "model_context_window_exceeded"

    body |= {"messages": [user(text + "a")], "input": text + "a"}
    with pytest.raises(
        openai.BadRequestError, match="maximum context length is 4096 tokens"
    ) as caught:
        server.client(openai).chat.completions.create(
            model="a", messages=body["messages"], stream=True
        )
    assert caught.value.code == "context_length_exceeded"
    assert complaint(MESSAGES, server.ask(MESSAGES, body, 400)) == (
        "prompt is too long: 4097 tokens > 4096 maximum"
    )
    assert server.ask(f"{MESSAGES}/count_tokens", body) == {"input_tokens": 4097}
    assert server.ask(RESPONSES, body, 400)["error"]["code"] == "context_length_exceeded"
    (created, _), (failed, last) = server.events(RESPONSES, body)
    assert (created, failed) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_wrong_paths_methods_and_protocols(server):
    assert "no route" in complaint(CHAT, server.ask("/v1/embeddings", {}, 404))
    assert "no route" in complaint(MESSAGES, server.ask("/../a", None, 404, anthropic_version="1"))
    for method in ("GET", "PUT", "MILL"):
        assert server.send(CHAT, None, method).status == 405
    for text in (b"hello\r\n\r\n", b"GET / HTTP/1.1\r\nA: " + b"a" * 40_000 + b"\r\n\r\n"):
        connection = server.connect()
        connection.sendall(text)
        status, body = receive(connection)
        assert status == 400 and complaint(CHAT, body) == complaint(MESSAGES, body)


def test_a_connection_is_used_again(server):
    connection = server.begin("/health", None, "HEAD")
    assert connection.getresponse().read() == b""
    for stream in (True, False, True):
        body = json.dumps(BODIES[CHAT] | {"stream": stream}).encode()
        connection.request("POST", CHAT, iter([body]), {"Expect": "100-continue"})
        assert b"slowly" in connection.getresponse().read()


def test_the_page_may_load_nothing_from_elsewhere(server):
    page = server.send("/")
    assert page.headers["Content-Type"].startswith("text/html") and page.body
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "*" not in policy


def test_large_bodies(strict):
    for body in (b" " * 65537, b" " * (4 << 20), iter([b" " * 4096] * 17)):
        assert "--max-body" in complaint(MESSAGES, strict.ask(MESSAGES, body, 413))
    strict.ask(CHAT, json.dumps(BODIES[CHAT]).ljust(65536))

    partial = b"POST /tokenize HTTP/1.1\r\nContent-Length: 65536\r\n\r\n" + b" " * 60000
    connections = [strict.connect() for _ in range(10)]
    for connection in connections:
        connection.sendall(partial)
    assert {receive(connection)[0] for connection in connections} == {408, 429}


def test_slow_clients_are_let_go(strict):
    silent, slow = strict.connect(), strict.connect()
    slow.settimeout(0.2)
    slow.sendall(b"GET /health HTTP/1.1\r\nA: ")
    for _ in range(100):
        try:
            slow.sendall(b"a")
            slow.recv(1, socket.MSG_PEEK)
            break
        except TimeoutError:
            pass
    assert receive(slow)[0] == 408
    assert silent.recv(1) == b""

    deaf = strict.begin(
        CHAT, BODIES[CHAT] | script("endless") | {"stream": True, "logprobs": False}
    )
    deaf.sock.recv(1)
    strict.wait_for(running=0)


def test_idle_connections_make_room_for_new_ones(server):
    first, *rest = [server.connect() for _ in range(520)]
    assert server.ask("/health") == {"status": "ok"}
    first.settimeout(10)
    assert first.recv(1) == b""
    for connection in rest:
        connection.close()


def test_other_origins_and_rebound_names(strict):
    for host in ("localhost:1", "[::1]:80", "127.0.0.1", "MILL.example"):
        strict.ask("/v1/models", Host=host, Origin=f"http://{host}")
    for host in ("b.example", "localhost.b.example", "127.0.0.1.b.example:80"):
        assert "--allow-host" in complaint(CHAT, strict.ask("/v1/models", None, 403, Host=host))
    for origin in (
        "https://b.example",
        "null",
        "http://127.0.0.1:1",
        "https://a.example.b.example",
    ):
        for method in ("POST", "OPTIONS"):
            response = strict.send(CHAT, BODIES[CHAT], method, Origin=origin)
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)
    allowed = {"Origin": "https://a.example", "Access_Control_Request_Headers": "x-api-key"}
    for method, status in (("OPTIONS", 204), ("POST", 200)):
        response = strict.send(CHAT, BODIES[CHAT], method, **allowed)
        assert response.status == status
        assert response.headers["Access-Control-Allow-Origin"] == "https://a.example"
        assert response.headers["Access-Control-Allow-Headers"] == "x-api-key"


def test_the_key(serve, scripted_model):
    with serve(scripted_model, "--api-key", "sluice") as server:
        assert "listening on http://127.0.0.1:" in server.log.read_text()
        for sdk in (openai, anthropic):
            assert server.client(sdk, "sluice").models.list().data
            for wrong in ("sluic", "sluices"):
                with pytest.raises(sdk.AuthenticationError):
                    server.client(sdk, wrong).models.list()
        for path, body in [
            *BODIES.items(),
            ("/tokenize", {}),
            ("/metrics", None),
            ("/state", None),
        ]:
            assert "key" in complaint(path, server.ask(path, body, 401))
        assert server.send("/health").status == server.send("/").status == 200


def test_wrong_flags_are_refused_at_the_start(headrace, server, scripted_model):
    for flags, status, cause in [
        (["--port", 65536], 2, "--port"),
        (["--api-key", ""], 2, "--api-key"),
        (["--port", server.port], 1, "another --port"),
        (["--port", 0, "--top-p", 2], 2, "top-p"),
        (["--port", 0, "--mem", "20M"], 1, "use --mem"),
        (["--port", 0, "--cache-dir", scripted_model / "config.json"], 1, "config.json"),
    ]:
        assert cause in headrace("serve", scripted_model, *flags, status=status).stderr
