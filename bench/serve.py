#!/usr/bin/env python3
"""Measures decoding over HTTP: against `headrace bench`, under a JSON grammar, and four at once.

    python bench/serve.py MODEL [--threads N] [--gen N] [--llama-server PATH]

A rate runs from the first text that a client receives to the last. Drafting is off, and the
measurements take turns, so that a machine whose speed drifts treats them alike.
"""

import argparse
import http.client
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from programs import add_headrace_options, run, serving

TOGETHER = 4
CONTEXT = 2048
PROMPTS = [f"A JSON list of famous {things}:\n" for things in ("mills", "rivers", "books", "ships")]
ENTRY = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "year": {"type": "integer"}},
    "required": ["name", "year"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ENTRY, "minItems": 200}  # never finished within the limit
GRAMMAR = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
# llama-server fails a reply that is not UTF-8. In a generated model, these tokens are stray bytes.
NO_STRAY_BYTES = {"logit_bias": {str(token): -100 for token in range(128, 256)}}


class Stream(NamedTuple):
    first: float
    last: float
    tokens: int  # after the first


def stream(port: int, prompt: str, fields: dict[str, Any]) -> Stream:
    body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, "stream": True, **fields}
    body["stream_options"] = {"include_usage": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(response.read().decode())
        lines = [(time.monotonic(), line) for line in response]
    events = [(when, json.loads(line[6:])) for when, line in lines if line.startswith(b"data: {")]
    if "error" in events[-1][1]:
        sys.exit(f"the server failed: {events[-1][1]['error']}")
    first = min(when for when, event in events if any(c["text"] for c in event["choices"]))
    return Stream(first, events[-1][0], events[-1][1]["usage"]["completion_tokens"] - 1)


def rate(port: int, clients: int, fields: dict[str, Any]) -> float:
    with ThreadPoolExecutor(clients) as pool:
        streams = list(pool.map(lambda prompt: stream(port, prompt, fields), PROMPTS[:clients]))
    seconds = max(s.last for s in streams) - min(s.first for s in streams)
    return sum(s.tokens for s in streams) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    add_headrace_options(parser)
    parser.add_argument("--llama-server", type=Path, help="also measure this program")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gen", type=int, default=128, help="tokens in each reply")
    parser.add_argument("--reps", type=int, default=5)
    args = parser.parse_args()

    engine = [args.model, "--threads", args.threads, "--isa", args.isa, "--draft", "off"]
    engine += ["--ctx", CONTEXT]
    limit = {"max_tokens": args.gen, **NO_STRAY_BYTES}

    def bench() -> float:
        words = ["--prompt", 0, "--depth", 8, "--gen", args.gen, "--reps", 1, "--json"]
        return float(
            json.loads(run(args.headrace, "bench", *engine, *words).stdout)["decode_tok_s"]
        )

    with ExitStack() as servers:
        port = servers.enter_context(
            serving(args.headrace, "serve", *engine, "--parallel", TOGETHER)
        ).port
        # A name, how to measure it, and what to compare it with.
        rows: list[tuple[str, Callable[[], float], str]] = [
            ("bench", bench, "bench"),
            ("one stream", lambda: rate(port, 1, limit), "bench"),
            ("one stream, JSON grammar", lambda: rate(port, 1, limit | GRAMMAR), "bench"),
            ("four streams", lambda: rate(port, TOGETHER, limit), "one stream"),
        ]
        if args.llama_server:
            words = [
                "-m",
                args.model,
                "-t",
                args.threads,
                "-np",
                TOGETHER,
                "-c",
                TOGETHER * CONTEXT,
            ]
            peer = servers.enter_context(serving(args.llama_server, *words)).port
            rows += [
                ("llama-server, one stream", lambda: rate(peer, 1, limit), "one stream"),
                ("llama-server, four streams", lambda: rate(peer, TOGETHER, limit), "four streams"),
            ]
        rounds: list[dict[str, float]] = [{} for _ in range(args.reps)]
        for turn, each in enumerate(rounds, 1):
            for name, measure, _ in rows:
                each[name] = measure()
                print(f"run {turn}: {name}: {each[name]:.1f}", file=sys.stderr)

    for name, _, base in rows:
        rates = [each[name] for each in rounds]
        ratio = statistics.median(each[name] / each[base] for each in rounds)
        print(
            f"{name:28}{statistics.median(rates):8.1f} tok/s ({min(rates):.1f} to {max(rates):.1f})"
            f"  {ratio:.2f} of {base}"
        )


if __name__ == "__main__":
    main()
