"""Runs the programs that the benchmarks compare."""

import argparse
import http.client
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent


def add_headrace_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--headrace", type=Path, default=HERE.parent / "build" / "headrace")
    parser.add_argument(
        "--isa", default="auto", help="caps headrace; peers use what they were built for"
    )


def run(*words: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
    """Ends the benchmark if the program fails, with the last of what it said."""
    command = [str(word) for word in words]
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\nstatus {done.returncode} from {shlex.join(command):.300}")
    return done


def headrace(args: argparse.Namespace, command: str, *words: object) -> Any:
    """The report of a command on args.model."""
    common = "--isa", args.isa, "--json"
    return json.loads(run(args.headrace, command, args.model, *words, *common).stdout)


class Server(NamedTuple):
    port: int
    process: subprocess.Popen[bytes]


def is_healthy(port: int) -> bool:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


@contextmanager
def serving(*words: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(word) for word in (*words, "--port", port)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()[-2000:]}\n{command[0]} ended before it was ready")
                time.sleep(0.2)
            yield Server(port, process)
        finally:
            process.terminate()
            process.wait()
