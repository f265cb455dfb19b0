#!/usr/bin/env python3
"""Prints time and memory at one and at ten times the prompt, the conversation and the experts.

The models are the generator's tiny one. Time is the whole process's user and system time on one
thread, which other work on the machine disturbs far less than the clock.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from programs import HERE, add_headrace_options, run

MIB = 1 << 20


class Job(NamedTuple):
    words: list[object]
    stdin: str = ""


class Cost(NamedTuple):
    seconds: float
    peak: float


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(args: argparse.Namespace, job: Job) -> Cost:
    common = "--threads", 1, "--draft", "off", "--isa", args.isa, "--json"
    seconds, peaks = [], []
    for _ in range(args.runs):
        before = children_seconds()
        report = json.loads(run(args.headrace, *job.words, *common, stdin=job.stdin).stdout)
        seconds.append(children_seconds() - before)
        peaks.append(report["peak_rss_bytes"])
    return Cost(statistics.median(seconds), max(peaks))


def bench(model: Path, prompt: int, reply: int, budget: str = "1G") -> Job:
    return Job(["bench", model, "--prompt", prompt, "--gen", reply, "--reps", 1, "--mem", budget])


def chat(model: Path, turns: int, budget: str = "1G") -> Job:
    lines = "".join(f"Question {n:03}: what does the wheel do?\n" for n in range(turns))
    return Job(["chat", model, "-n", 16, "--temp", 0, "--no-history", "--mem", budget], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_headrace_options(parser)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", default="/var/tmp", help="for the models, on a real disk")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        few, many = Path(folder, "few.gguf"), Path(folder, "many.gguf")
        for path, count in (few, 32), (many, 320):
            run(sys.executable, HERE / "make_model.py", path, "--preset=tiny", "--experts", count)
        pairs = {
            "A prompt of 1,000 tokens": [bench(few, tokens, 0) for tokens in (1000, 10000)],
            "A conversation of 15 turns": [chat(few, turns) for turns in (15, 150)],
            "32 experts, resident": [bench(model, 1000, 200) for model in (few, many)],
            "32 experts, `--mem 80M`": [bench(model, 1000, 200, "80M") for model in (few, many)],
        }
        print("| Load | CPU seconds | At ten times | Peak MiB | At ten times |")
        print("|---|---|---|---|---|")
        for title, jobs in pairs.items():
            one, ten = (measure(args, job) for job in jobs)
            times = f"{one.seconds:.2f} | {ten.seconds:.2f}"
            print(
                f"| {title} | {times} | {one.peak / MIB:.0f} | {ten.peak / MIB:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
