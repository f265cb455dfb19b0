"""An installed copy is complete: a program builds and runs against it with pkg-config alone."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODEL = ROOT / "tests" / "fixtures" / "models" / "qwen3_5_moe" / "model.gguf"


def output(*words, **env):
    done = subprocess.run(words, capture_output=True, env=os.environ | env)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode(errors="surrogateescape")


@pytest.fixture(scope="module")
def prefix(command, binary, tmp_path_factory):
    if len(command) > 1:
        pytest.skip("needs a native build")
    folder = tmp_path_factory.mktemp("prefix")
    output("cmake", "--install", binary.parent, "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.rglob("libheadrace.so"))


@pytest.fixture(scope="module")
def example(binary, library):
    """Built with the library's compiler and flags, since a sanitizer must be in both."""
    cache = (binary.parent / "CMakeCache.txt").read_text()
    compiler, flags = (
        re.search(rf"^CMAKE_C_{name}:\w+=(.*)", cache, re.MULTILINE)[1].split()
        for name in ("COMPILER", "FLAGS")
    )
    search = str(library.parent / "pkgconfig")
    flags += output("pkg-config", "--cflags", "--libs", "headrace", PKG_CONFIG_PATH=search).split()
    strict = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    program = library.parent / "generate"
    source = ROOT / "examples" / "generate.c"
    output(*compiler, *strict, source, "-o", program, *flags, f"-Wl,-rpath,{library.parent}")
    return program


def test_the_library_exports_the_header_and_nothing_else(prefix, library):
    header = (prefix / "include" / "headrace.h").read_text()
    declared = re.findall(r"^HR_API [^(]*?(\w+)\(", header, re.MULTILINE)
    symbols = output("nm", "--dynamic", "--defined-only", library).splitlines()
    assert sorted(line.split()[-1] for line in symbols) == sorted(declared)


def test_the_library_neither_prints_nor_exits(library):
    symbols = output("nm", "--dynamic", "--undefined-only", library).splitlines()
    used = {line.split()[-1].partition("@")[0] for line in symbols}
    assert "free" in used
    assert not used & {"exit", "_exit", "stdout", "stderr", "printf", "puts", "perror"}


def test_the_example_answers_as_the_installed_program_does(prefix, example):
    reply = output(example, MODEL, "Hello", "12")
    same = output(
        prefix / "bin" / "headrace", "run", MODEL, "-p", "Hello", "-n", "12", "--temp", "0"
    )
    assert len(reply) > 6
    assert printable(reply) == printable(same)


def printable(text):
    """Random weights give stray bytes, which only the program mends."""
    return re.sub(r"[^!-~]", "", text)


def test_the_example_reports_a_missing_model(example, tmp_path):
    done = subprocess.run([example, tmp_path / "absent", "Hello"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "absent" in done.stderr
