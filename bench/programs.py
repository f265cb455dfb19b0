"""Runs the programs that the benchmarks compare."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def add_headrace_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--headrace", type=Path, default=HERE.parent / "build" / "headrace")
    parser.add_argument(
        "--isa", default="auto", help="caps headrace; peers use what they were built for"
    )


def run(*words: object) -> subprocess.CompletedProcess[str]:
    """Ends the benchmark if the program fails, with the last of what it said."""
    command = [str(word) for word in words]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\nstatus {done.returncode} from {shlex.join(command):.300}")
    return done
