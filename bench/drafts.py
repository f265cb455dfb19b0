#!/usr/bin/env python3
"""Times replies with and without drafts, in turns, and checks that they are the same.

On a card they may differ, for its rounding depends on the batch; the row then says so.
The tasks are a small edit to a pasted function, where lookup should win, and free prose, where only
an MTP head can. --prompt replaces both with a raw text to continue. Other flags go to headrace.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from programs import HERE, add_headrace_options, headrace

EDIT = "Rename `command` to `argv` in this code. Reply with the whole code.\n\n```python\n{}```"
PROSE = "Explain how a water mill works, and how it changed village life."


def tasks(args: argparse.Namespace) -> dict[str, list[str]]:
    if args.prompt:
        return {"prompt": ["--raw", "--ignore-eos", "-p", args.prompt]}
    code = (HERE / "drafts_code.txt").read_text()  # fixed, so that counts stay comparable
    return {"code edit": ["-p", EDIT.format(code)], "prose": ["-p", PROSE]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--modes", nargs="+", default=["auto", "lookup"], help="MODE or MODE:MAX")
    parser.add_argument("--prompt")
    parser.add_argument("--gen", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    add_headrace_options(parser)
    args, more = parser.parse_known_args()

    def reply(task: list[str], mode: str) -> Any:
        name, _, most = mode.partition(":")
        words: list[object] = ["--draft", name, *(["--draft-max", most] if most else [])]
        words += ["-n", args.gen, "--temp", 0, "--seed", 1, *more]
        return headrace(args, "run", *task, *words)

    print(
        "| Task | Drafts | Drafted | Right | Tokens a second | Ratio |\n|---|---|---|---|---|---|"
    )
    for title, task in tasks(args).items():
        modes = ["off", *args.modes]
        turns = [{mode: reply(task, mode) for mode in modes} for _ in range(args.runs)]
        for mode in modes:
            changed = any(turn[mode]["tokens"] != turn["off"]["tokens"] for turn in turns)
            if changed and turns[0][mode]["device"] == "cpu":
                sys.exit(f"--draft {mode} changed the reply")
            rate = statistics.median(turn[mode]["decode_tok_s"] for turn in turns)
            ratio = statistics.median(
                turn[mode]["decode_tok_s"] / turn["off"]["decode_tok_s"] for turn in turns
            )
            counts = f"{turns[-1][mode]['drafted']} | {turns[-1][mode]['accepted']}"
            label = f"{mode}, with another reply" if changed else mode
            print(f"| {title} | {label} | {counts} | {rate:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
