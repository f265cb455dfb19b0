"""Batching, the queue, reuse of prompts, memory, rest and shutdown, as clients see them."""

import json
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import BODIES, read_event, script, user, wait_until

pytest_plugins = ["serving"]

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
ENDLESS = BODIES[CHAT] | script("endless")


def words(count, seed=0):
    """A text of so many tokens."""
    return "".join(random.Random(seed).choices("bcdfgjklmpq", k=count))


def system(text):
    return {"role": "system", "content": text}


def converse(server, messages, **fields):
    """Returns the reply, the tokens that were read for it and those that were not."""
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    reply = server.ask(CHAT, body | fields)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"], reply["usage"]["prompt_tokens"] - cached, cached


def test_each_reply_in_a_batch_is_the_one_that_it_would_get_alone(serve, hybrid_model):
    def reply(server, index):
        body = {"prompt": words(40 + 230 * index, index), "max_tokens": 60, "ignore_eos": True}
        return server.ask(COMPLETIONS, body | {"seed": index, "logprobs": 2})["choices"]

    with serve(hybrid_model) as server:
        alone = [reply(server, index) for index in range(6)]
    with serve(hybrid_model, "--parallel", 4, "--batch", 100) as server:
        server.begin(CHAT, BODIES[CHAT] | {"ignore_eos": True})
        server.wait_for(running=1)
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda index: reply(server, index), range(6))) == alone
        assert server.ask("/state")["requests"]["running"] == 1  # so all had its company


def test_the_queue_is_bounded_and_never_silent(serve, scripted_model):
    with serve(scripted_model, "--queue", 4, "--timeout", 1) as server:
        hog = server.begin(CHAT, ENDLESS)
        server.wait_for(running=1)
        waiting = [server.begin(path, body | {"stream": True}) for path, body in BODIES.items()]
        streams = [connection.getresponse() for connection in waiting]
        for stream in [*streams, streams[2]]:
            read_event(stream)
        refused = server.send(MESSAGES, BODIES[MESSAGES] | {"stream": True})
        assert refused.status == 429 and refused.headers["Retry-After"]
        assert json.loads(refused.body)["error"]["type"] == "rate_limit_error"

        chat, plain, response, message = map(read_event, streams)
        assert (chat[1]["choices"][0]["delta"], plain[1]["choices"][0]["text"]) == ({}, "")
        assert (response[0], message[0]) == ("response.in_progress", "ping")
        streams.pop().close()
        waiting.pop().close()
        server.wait_for(running=1, queued=3)
        hog.close()
        assert all(b"slowly" in stream.read() for stream in streams)


def test_a_client_that_leaves_in_a_prompt_stops_the_work_and_loses_none(serve, hybrid_model):
    messages = [user(words(60_000))]
    with serve(hybrid_model, "--batch", 64) as server:
        read = 0
        for _ in range(2):
            connection = server.begin(CHAT, {"messages": messages})
            wait_until(lambda before=read: server.ask("/state")["tokens"]["prompt"] > before + 500)
            connection.close()
            server.wait_for(running=0)
            tokens = server.ask("/state")["tokens"]
            assert tokens["cached"] == read and tokens["prompt"] < 60_000
            read = tokens["prompt"]


def test_no_prompt_is_read_twice_even_after_a_restart(serve, hybrid_model, tmp_path):
    history, flags = [system(words(10_000)), user("Begin")], ["--cache-dir", tmp_path]
    with serve(hybrid_model, *flags) as server:
        converse(server, history)
        for turn in range(20):
            before = len(server.prompt(messages=history)[0])
            history += [{"role": "assistant", "content": words(30, turn)}, user(words(20, -turn))]
            if turn % 5 == 4:
                history.append({"role": "developer", "content": "Be brief."})
            reply, _, cached = converse(server, history)
            assert cached >= before - 2  # <think> is not there in the next turn
            converse(server, [user(f"A title for {words(300, turn)}")])
        _, read, cached = converse(server, [history[0], user("Another question")])
        assert cached >= 10_000 and read < 50
    with serve(hybrid_model, *flags) as server:
        again, read, _ = converse(server, history)
        assert again == reply and read <= 2


def test_claude_codes_changing_header_is_dropped(serve, hybrid_model):
    with serve(hybrid_model) as server:
        for turn in range(2):
            blocks = [f"x-anthropic-billing-header: cch={turn};", words(600)]
            body = {"system": [{"type": "text", "text": text} for text in blocks]}
            usage = server.ask(MESSAGES, body | {"messages": [user()], "max_tokens": 1})["usage"]
        assert usage["cache_read_input_tokens"] > 600


def test_replies_that_start_together_read_their_prompt_once(serve, hybrid_model, scripted_model):
    for model in (hybrid_model, scripted_model):
        with serve(model, "--parallel", 4) as server:
            converse(server, [user(words(2000))], n=4)
            assert server.ask("/state")["tokens"]["prompt"] < 2100


def test_a_long_run_stays_inside_a_small_budget(headrace, serve, make_model, own_memory):
    model = make_model("--experts", 256)
    refusal = headrace("serve", model, "--port", 0, "--parallel", 2, "--mem", "1M", status=1).stderr
    least = re.search(r"--mem (\S+) or more", refusal)[1]

    def run(*flags):
        with serve(model, "--parallel", 2, *flags) as server, ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda i: converse(server, [user(words(100, i))])[0], range(6)))
            server.ask(CHAT, {"messages": [user("a" * 500_000)]}, 400)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            return (
                replies,
                server.ask("/state"),
                1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]),
            )

    replies, state, peak = run("--mem", least)
    assert replies == run()[0]
    assert {"0", "1"} == set("".join(state["tiers"])) and state["disk"]["expert_misses"]
    assert peak <= state["memory"]["budget"]


def test_an_idle_server_does_nothing(serve, hybrid_model, tmp_path, thread_sanitizer):
    if thread_sanitizer:
        pytest.skip("the sanitizer has a thread that keeps waking")

    def activity():
        threads = Path(f"/proc/{server.process.pid}/task").iterdir()
        ticks = Path(f"/proc/{server.process.pid}/stat").read_text().split()[13:15]
        return ticks, [re.findall(r"ctxt_switches:.*", (t / "status").read_text()) for t in threads]

    with serve(hybrid_model, "--threads", 2, "--cache-dir", tmp_path) as server:
        converse(server, [user(words(600))])
        wait_until(lambda: b"prefix_cache_disk_bytes 0" not in server.send("/metrics").body)
        time.sleep(0.3)
        before = activity()
        time.sleep(1)
        assert activity() == before


def test_sigterm_lets_replies_finish_and_a_second_ends_them(
    serve, scripted_model, thread_sanitizer
):
    tokens = 300 if thread_sanitizer else 3000  # well within the time that the server grants
    with serve(scripted_model, "--parallel", 2) as server:
        endless = server.begin(MESSAGES, BODIES[MESSAGES] | script("endless"))
        server.wait_for(running=1)
        kept = server.begin("/health")
        kept.getresponse().read()
        finite = server.begin(CHAT, ENDLESS | {"stream": True, "max_tokens": tokens}).getresponse()
        server.process.send_signal(signal.SIGTERM)
        assert re.search(rb'"finish_reason":"length".*\[DONE\]', finite.read(), re.S)
        wait_until(lambda: "finishing" in server.log.read_text())
        kept.request("GET", "/health")
        assert kept.getresponse().status == 503
        server.process.send_signal(signal.SIGTERM)
        assert json.loads(endless.getresponse().read())["error"]["type"] == "overloaded_error"
