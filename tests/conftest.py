"""Finds the binary under test, runs it, and generates models for it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from replies import DIALECTS, Dialect

ROOT = Path(__file__).resolve().parent.parent
HANG_SECONDS = 600
ELF_AARCH64 = 183

# What each instruction set needs, as /proc/cpuinfo spells it.
ISA_FLAGS = {
    "scalar": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    "amx": {"avx512_vnni", "amx_tile", "amx_int8"},
    "neon": {"asimddp"},
}


def pytest_addoption(parser):
    parser.addoption("--binary", default=ROOT / "build" / "headrace", help="the program to test")
    parser.addoption("--emulator", default="", help="runs a cross build, e.g. qemu-aarch64")


def pytest_collection_modifyitems(items):
    for item in items:
        if "card" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def state_home(monkeypatch, tmp_path):
    """What a test types must stay out of the user's own history."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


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


@pytest.fixture(scope="session", params=ISA_FLAGS)
def isa(request, pytestconfig, binary):
    """Each instruction set in turn. The engine is not asked, so it cannot excuse itself."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if pytestconfig.getoption("--emulator") and binary.read_bytes()[18] == ELF_AARCH64:
        flags = ISA_FLAGS["neon"]
    if not ISA_FLAGS[request.param] <= flags:
        pytest.skip(f"this processor lacks {request.param}")
    return request.param


@pytest.fixture(scope="session")
def emulated(binary):
    return binary.parent.name == "build-emulated"


@pytest.fixture(scope="session")
def thread_sanitizer(binary):
    return b"__tsan_init" in binary.read_bytes()


@pytest.fixture(scope="session")
def own_memory(command, binary, thread_sanitizer):
    """For tests that weigh the process."""
    if len(command) > 1 or thread_sanitizer or b"__asan_init" in binary.read_bytes():
        pytest.skip("an emulator's or a sanitizer's memory counts too")


@pytest.fixture(scope="session")
def pread(thread_sanitizer):
    """The flag for the other reader, where it must leave the cache's size as it is."""
    if thread_sanitizer:
        pytest.skip("the sanitizer's memory for the reader's threads comes out of the budget")
    return "--reader", "pread"


@pytest.fixture(scope="session")
def card(emulated):
    """As with `isa`, the engine is not asked."""
    if not emulated and not Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has no NVIDIA card")


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """Runs bench/make_model.py on its tiny preset with more options, and returns the path."""
    folder = tmp_path_factory.mktemp("generated")

    def make(*options):
        path = folder / "".join(["tiny", *map(str, options)])
        if not path.exists():
            script = ROOT / "bench" / "make_model.py"
            words = [sys.executable, script, path, "--preset", "tiny", *map(str, options)]
            subprocess.run(words, check=True)
        return path

    return make


@pytest.fixture(scope="session")
def dialects(command, binary, tmp_path_factory):
    """A tokenizer for each way of writing calls, by name, ready to follow replies."""
    driver = [*command[:-1], binary.parent / "drive_reply"]
    return {name: Dialect(driver, tmp_path_factory.mktemp(name), name) for name in DIALECTS}
