"""Finds the binary under test and runs it."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
HANG_SECONDS = 600


def pytest_addoption(parser):
    parser.addoption("--binary", default=ROOT / "build" / "headrace", help="the program to test")
    parser.addoption("--emulator", default="", help="runs a cross build, e.g. qemu-aarch64")


@pytest.fixture(scope="session")
def binary(pytestconfig):
    path = Path(pytestconfig.getoption("--binary")).resolve()
    if not path.is_file():
        pytest.fail(f"{path} is missing: run make, or pass --binary", pytrace=False)
    return path


@pytest.fixture(scope="session")
def command(pytestconfig, binary):
    """The words that start the binary, for tests that manage the process themselves."""
    return [*shlex.split(pytestconfig.getoption("--emulator")), str(binary)]


@pytest.fixture(scope="session")
def headrace(command):
    """Runs the binary and checks its exit status, unless that is None.

    `stdin` is text or bytes, and `env` adds to the environment (None removes a variable).
    Output comes back as text with its line ends intact and stray bytes as surrogate escapes.
    """

    def run(*args, stdin=None, status=0, env=None):
        if isinstance(stdin, str):
            stdin = stdin.encode(errors="surrogateescape")
        merged = {**os.environ, **(env or {})}
        done = subprocess.run(
            [*command, *(arg if isinstance(arg, bytes) else str(arg) for arg in args)],
            input=stdin or b"",
            capture_output=True,
            env={name: str(value) for name, value in merged.items() if value is not None},
            timeout=HANG_SECONDS,
        )
        done.stdout = done.stdout.decode(errors="surrogateescape")
        done.stderr = done.stderr.decode(errors="surrogateescape")
        assert status is None or done.returncode == status, done.stderr
        return done

    return run
