#!/usr/bin/env python3
"""Keeps a server under clients that cancel, stall and reconnect, and checks every reply.

    python bench/soak.py MODEL [--minutes 30]

The model streams under nearly the least budget, with a prefix cache too small for the
conversations. Each reply must have the text and the log-probabilities that a server with all
weights in memory gave to that request alone. Exits with 1 if anything was wrong.
"""

import argparse
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from programs import add_headrace_options, serving

CLIENTS = 8
CONTEXT = 2048
PATIENCE = 2  # the server's --timeout
HANG_SECONDS = 300
MIB = 1 << 20
DRIFT = 2 * MIB  # memory that grows by more is not flat
WORDS = ["mill", "wheel", "river", "sluice", "grain", "stone", "weir", "flour", "turns", "the"]
FORM = {"type": "array", "items": {"type": "integer"}, "minItems": 3}


@dataclass
class Reply:
    text: str = ""
    scores: list[float] = field(default_factory=list)

    def add(self, answer: dict[str, Any]) -> None:
        """Takes a whole answer or one event, of either completions route."""
        for choice in answer["choices"]:
            said = choice.get("delta") or choice.get("message") or {}
            self.text += choice.get("text") or said.get("content") or ""
            scores = choice.get("logprobs") or {}
            self.scores += scores.get("token_logprobs") or []
            self.scores += [each["logprob"] for each in scores.get("content") or []]

    def starts(self, whole: "Reply") -> bool:
        return whole.text.startswith(self.text) and whole.scores[: len(self.scores)] == self.scores


class Case(NamedTuple):
    path: str
    body: dict[str, Any]
    reply: Reply


class Sample(NamedTuple):
    resident: int
    heap: int
    descriptors: int


def connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=HANG_SECONDS)


def ask_alone(port: int, path: str, body: dict[str, Any]) -> Case:
    with closing(connect(port)) as connection:
        connection.request("POST", path, json.dumps(body))
        answer = json.load(connection.getresponse())
    reply = Reply()
    reply.add(answer)
    assert reply.scores, "without log-probabilities, random weights would hide a wrong state"
    return Case(path, body, reply)


def record_conversations(port: int, count: int) -> list[list[Case]]:
    """Conversations of three turns under a few system prompts, each with a completion after it."""
    rng = random.Random(0)

    def prose(most: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    def options() -> dict[str, Any]:
        chosen = {"temperature": rng.choice([0, 1]), "seed": rng.randrange(1000)}
        if rng.random() < 0.2:
            return chosen | {"response_format": {"type": "json_object", "schema": FORM}}
        return chosen

    systems = [prose(90) for _ in range(3)]
    conversations = []
    for _ in range(count):
        messages, cases = [{"role": "system", "content": rng.choice(systems)}], []
        for _ in range(3):
            messages = [*messages, {"role": "user", "content": prose(12)}]
            body = {"messages": messages, "max_tokens": rng.randint(4, 24), "logprobs": True}
            cases.append(ask_alone(port, "/v1/chat/completions", body | options()))
            messages = [*messages, {"role": "assistant", "content": cases[-1].reply.text}]
        body = {"prompt": prose(20), "max_tokens": 32, "logprobs": 0}
        conversations.append([*cases, ask_alone(port, "/v1/completions", body | options())])
    return conversations


class Client:
    HABITS = ("plain", "streamed", "cancelled", "left", "slow sender", "slow reader", "fell silent")
    ODDS = (5, 5, 4, 2, 1, 1, 1)

    def __init__(self, port: int, seed: int) -> None:
        self.connection = connect(port)  # opens itself again after a close
        self.rng = random.Random(seed)
        self.counts: Counter[str] = Counter()

    def send(self, case: Case, habit: str) -> None:
        data = json.dumps(case.body | {"stream": habit != "plain"}).encode()
        self.connection.putrequest("POST", case.path)
        self.connection.putheader("Content-Length", str(len(data)))
        self.connection.endheaders(data[:20])
        if habit == "slow sender":
            time.sleep(PATIENCE / 8)
        if habit != "fell silent":
            self.connection.send(data[20:])

    def judge(self, case: Case, habit: str) -> str:
        self.send(case, habit)
        if habit == "left":
            time.sleep(self.rng.uniform(0, 0.1))
            return habit
        response = self.connection.getresponse()
        if response.status != 200 or habit == "fell silent":
            expected = {408: habit} if habit == "fell silent" else {429: "overloaded"}
            return expected.get(response.status, f"WRONG status {response.status}")
        reply, events = Reply(), self.rng.randint(1, 3)
        if habit == "plain":
            reply.add(json.load(response))
        if habit == "slow reader":
            time.sleep(PATIENCE * 1.5)
        for line in response:
            if line.startswith(b"data: {"):
                reply.add(json.loads(line[6:]))
                if habit == "cancelled" and not (events := events - 1):
                    return habit if reply.starts(case.reply) else "WRONG start of a reply"
        return habit if reply == case.reply else "WRONG reply"

    def converse(self, conversations: list[list[Case]], pause: float, deadline: float) -> None:
        while time.monotonic() < deadline:
            for case in self.rng.choice(conversations):
                habit = self.rng.choices(self.HABITS, self.ODDS)[0]
                try:
                    outcome = self.judge(case, habit)
                except (OSError, http.client.HTTPException, KeyError) as error:
                    outcome = f"WRONG {habit}: {error!r}"
                self.counts[outcome] += 1
                rest = self.rng.expovariate(1 / pause)
                if outcome not in ("plain", "streamed") or rest > PATIENCE / 4:
                    self.connection.close()
                time.sleep(max(0, min(rest, deadline - time.monotonic())))
        self.connection.close()


def status_bytes(pid: int, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def heap_bytes(pid: int) -> int:
    """With the stacks. The rest is code, which the kernel may drop, and the weights and the pool,
    which ask for huge pages; the pool's share rises and falls with what it lends."""
    maps = Path(f"/proc/{pid}/smaps").read_text()
    areas = re.findall(r"^Anonymous: *(\d+).*?^VmFlags:([^\n]*)", maps, re.MULTILINE | re.DOTALL)
    return sum(int(size) << 10 for size, flags in areas if "hg" not in flags.split())


def sample(pid: int) -> Sample:
    descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return Sample(status_bytes(pid, "VmRSS"), heap_bytes(pid), descriptors)


def by_fifths(values: list[int]) -> list[float]:
    size = len(values) // 5
    return [statistics.median(values[i * size : (i + 1) * size]) for i in range(5)]


def least_budget(words: list[object]) -> int:
    """The server names it when it refuses a smaller one."""
    command = [str(word) for word in (*words, "--port", 0, "--mem", "1M")]
    refusal = subprocess.run(command, capture_output=True, text=True).stderr
    size, unit = re.findall(r"--mem ([\d.]+)([MG])", refusal)[-1]
    return int(float(size) * MIB * (1024 if unit == "G" else 1))


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    add_headrace_options(parser)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--pause", type=float, default=4, help="mean seconds between requests")
    parser.add_argument("--conversations", type=int, default=24)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    serve = [args.headrace, "serve", args.model, "--isa", args.isa, "--threads", args.threads]
    serve += ["--ctx", CONTEXT, "--quiet", "--no-think"]
    with serving(*serve, "--draft", "off", "--cache-mem", 1) as alone:
        conversations = record_conversations(alone.port, args.conversations)

    serve += ["--parallel", 3, "--queue", 2, "--timeout", PATIENCE]
    budget = least_budget(serve) + 4 * MIB
    with (
        tempfile.TemporaryDirectory() as cache,
        serving(*serve, "--mem", budget, "--cache-dir", cache, "--cache-quota", "64M") as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        pid, deadline = server.process.pid, time.monotonic() + args.minutes * 60
        idle, samples = sample(pid), []
        clients = [Client(server.port, seed) for seed in range(CLIENTS)]
        jobs = [pool.submit(each.converse, conversations, args.pause, deadline) for each in clients]
        while time.monotonic() < deadline:
            time.sleep(args.minutes / 10)
            samples.append(sample(pid))
        for job in jobs:
            job.result()
        time.sleep(PATIENCE)
        left_open = sample(pid).descriptors - idle.descriptors
        peak, busy = status_bytes(pid, "VmHWM"), cpu_seconds(pid) / (args.minutes * 60)
        with closing(connect(server.port)) as connection:
            connection.request("GET", "/state")
            state = json.load(connection.getresponse())

    counts = sum((each.counts for each in clients), Counter[str]())
    resident, heap = by_fifths([s.resident for s in samples]), by_fifths([s.heap for s in samples])
    print(f"{counts.total()} requests:", ", ".join(f"{n} {k}" for k, n in counts.most_common()))
    print(f"tokens: {state['tokens']}; disk: {state['disk']}; {busy:.0%} of a core")
    for name, fifths in ("resident", resident), ("heap", heap):
        print(f"{name} MiB in each fifth of the run:", *(f"{each / MIB:.1f}" for each in fifths))
    print(f"peak {peak / MIB:.1f} MiB of {budget / MIB:.1f}")
    faults = {
        "a wrong answer": any(outcome.startswith("WRONG") for outcome in counts),
        "the model did not stream": state["memory"]["resident"],
        "memory went over the budget": peak > budget,
        "resident memory grew": resident[-1] > max(resident[1:3]) + DRIFT,
        "the heap grew": heap[-1] > max(heap[1:3]) + DRIFT,
        "descriptors were left open": left_open > 0,
        "requests were left running": any(state["requests"].values()),
        "the server did not end well": server.process.returncode != 0,
    }
    sys.exit("; ".join(name for name, found in faults.items() if found) or 0)


if __name__ == "__main__":
    main()
