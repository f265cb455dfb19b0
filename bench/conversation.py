#!/usr/bin/env python3
"""Counts what each turn of a long conversation reads, and times its restoring after a restart.

The restore is cold: headrace drops the cache's files from the page cache as it writes them.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from programs import add_headrace_options, run

SENTENCE = "the mill wheel turns when water runs down a race and grinds corn to fine flour"


def system_prompt(args: argparse.Namespace) -> str:
    draw = random.Random(0)
    words = draw.choices(SENTENCE.split(), k=args.system)
    tokens = len(run(args.headrace, "tokenize", args.model, "-p", " ".join(words)).stdout.split())
    return " ".join(words[: len(words) * args.system // tokens])


def chat(args: argparse.Namespace, lines: list[str], *flags: object) -> list[dict[str, Any]]:
    words = args.headrace, "chat", args.model, "--json", "--temp", 0, "-n", args.reply, *flags
    done = subprocess.run(
        [*map(str, words), "--isa", args.isa, *args.flags],
        input="\n".join(lines),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    turns: list[dict[str, Any]] = json.loads(done.stdout)["turns"]
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to headrace.")
    parser.add_argument("model")
    add_headrace_options(parser)
    parser.add_argument("--system", type=int, default=10000, help="tokens of the system prompt")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--reply", type=int, default=32, help="most tokens of a reply")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure")
    args, flags = parser.parse_known_args()
    args.flags = flags
    questions = [f"Question {n + 1}: what does the wheel do?" for n in range(args.turns)]
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        saved, cache = Path(folder, "chat.json"), ("--cache-dir", Path(folder, "cache"))
        turns = chat(args, [*questions, f"/save {saved}"], "--system", system_prompt(args), *cache)
        saved.with_suffix(".json.hrstate").unlink()  # the cache directory alone must serve
        (restored,) = chat(args, [f"/load {saved}", "/retry"], *cache)
        stored = sum(path.stat().st_size for path in cache[1].iterdir())

    print("turn  prompt  read  previous reply and new message")
    before = 0
    for number, turn in enumerate(turns, 1):
        prompt = turn["prompt_tokens"]
        print(f"{number:4}{prompt:8}{prompt - turn['cached_tokens']:6}{prompt - before:6}")
        before = prompt
    prefill, restore = sum(turn["prefill_seconds"] for turn in turns), restored["prefill_seconds"]
    print(
        f"Restarted: {restored['cached_tokens']} of {restored['prompt_tokens']} tokens cached, "
        f"ready in {restore:.2f} s; reading them took {prefill:.1f} s ({restore / prefill:.1%}). "
        f"The directory held {stored / 2**20:.0f} MiB."
    )


if __name__ == "__main__":
    main()
