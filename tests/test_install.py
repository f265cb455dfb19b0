"""The packages are complete: unpacked anywhere, they run a model and build the example."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODEL = ROOT / "tests" / "fixtures" / "models" / "qwen3_5_moe" / "model.gguf"
CHECKERS = {"groff", "systemd-analyze"}  # which complain on stderr, and still succeed


def output(*words, cwd=None, **env):
    if not shutil.which(words[0]):
        pytest.skip(f"needs {words[0]}")
    done = subprocess.run(words, capture_output=True, cwd=cwd, env=os.environ | env)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return (done.stdout + done.stderr * (words[0] in CHECKERS)).decode(errors="surrogateescape")


@pytest.fixture(scope="module")
def packages(command, binary, tmp_path_factory):
    if len(command) > 1 or not shutil.which("dpkg-shlibdeps"):
        pytest.skip("needs a native build and dpkg-dev")
    folder = tmp_path_factory.mktemp("packages")
    output("cpack", "--config", binary.parent / "CPackConfig.cmake", "-B", folder)
    shutil.copy(MODEL, folder)
    shutil.rmtree(folder / "_CPack_Packages")
    return folder


@pytest.fixture(scope="module")
def deb(packages):
    output("dpkg-deb", "--extract", *packages.glob("*.deb"), packages / "root")
    return packages / "root" / "usr"


@pytest.fixture(scope="module")
def tarball(packages):
    (packages / "moved").mkdir()
    output("tar", "-xf", *packages.glob("*.tar.gz"), "--strip-components=1", cwd=packages / "moved")
    return packages / "moved"


@pytest.fixture(scope="module")
def library(deb, compiler):
    if "--coverage" in compiler:
        pytest.skip("gcov links symbols and messages of its own into the library")
    return next(deb.rglob("libheadrace.so"))


@pytest.fixture(scope="module")
def compiler(binary):
    """The library's, with its flags, since a sanitizer must be in both."""
    cache = (binary.parent / "CMakeCache.txt").read_text()
    names = "COMPILER", "FLAGS"
    return " ".join(re.search(rf"^CMAKE_C_{n}:\w+=(.*)", cache, re.MULTILINE)[1] for n in names)


def build_with_pkg_config(prefix, compiler, folder, static):
    lib = next(prefix.rglob("pkgconfig")).parent
    asked = ["--cflags", "--libs", *["--static"] * static, "headrace"]
    flags = output("pkg-config", *asked, PKG_CONFIG_PATH=str(lib / "pkgconfig"))
    flags = flags.replace("-lheadrace", "-l:libheadrace.a") if static else f"{flags} -Wl,-R{lib}"
    strict = "-std=c99 -Wall -Wextra -Wpedantic -Werror"
    output(*f"{compiler} {strict} generate.c -o generate {flags}".split(), cwd=folder)


def build_with_cmake(prefix, compiler, folder, static):
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(example C)\n"
        "find_package(headrace 0.1 REQUIRED)\nadd_executable(generate generate.c)\n"
        f"target_link_libraries(generate headrace::{'static' if static else 'headrace'})\n"
    )
    output("cmake", "-GNinja", ".", cwd=folder, CC=compiler, CMAKE_PREFIX_PATH=str(prefix))
    output("ninja", cwd=folder)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("package", "build"), [("deb", build_with_pkg_config), ("tarball", build_with_cmake)]
)
def test_the_example_answers_as_the_program_does(
    request, packages, compiler, tmp_path, package, build, static
):
    prefix, model = request.getfixturevalue(package), packages / MODEL.name
    shutil.copy(prefix / "share/doc/headrace/generate.c", tmp_path)
    build(prefix, compiler, tmp_path, static)
    example = tmp_path / "generate"
    assert ("libheadrace.so" in output("readelf", "--dynamic", example)) != static
    reply = output(example, model, "Hello", "12", cwd=tmp_path)
    words = "run", model, "-p", "Hello", "-n", "12", "--temp", "0"
    assert len(reply) > 6
    assert printable(reply) == printable(output(prefix / "bin/headrace", *words, cwd=tmp_path))

    done = subprocess.run([example, tmp_path / "absent", "Hello"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "absent" in done.stderr


def printable(text):
    """Random weights give stray bytes, which only the program mends."""
    return re.sub(r"[^!-~]", "", text)


def test_the_libraries_export_the_header_and_nothing_else(deb, library):
    header = (deb / "include" / "headrace.h").read_text()
    declared = re.findall(r"^HR_API [^(]*?(\w+)\(", header, re.MULTILINE)
    for kind, file in ("--dynamic", library), ("--extern-only", library.with_suffix(".a")):
        symbols = output("nm", kind, "--defined-only", file)
        assert sorted(re.findall(r"^\w+ \w (\w+)$", symbols, re.MULTILINE)) == sorted(declared)


def test_the_library_neither_prints_nor_exits(library):
    symbols = output("nm", "--dynamic", "--undefined-only", library).splitlines()
    used = {line.split()[-1].partition("@")[0] for line in symbols}
    assert "free" in used
    assert not used & {"exit", "_exit", "stdout", "stderr", "printf", "puts", "perror"}


def test_the_deb_depends_on_what_it_links(packages):
    depends = output("dpkg-deb", "--field", *packages.glob("*.deb"), "Depends")
    assert {"libc6", "libjansson4", "libpcre2-8-0"} <= set(re.findall(r"[\w.-]+", depends))


def flags_in(text):
    return set(re.findall(r"--[a-z][a-z-]*", text))


def test_the_man_page_and_the_completions_know_every_flag(deb, headrace):
    page = output("groff", "-man", "-ww", "-Tascii", "-P-cbou", deb / "share/man/man1/headrace.1")
    assert "warning" not in page
    bash = deb / "share/bash-completion/completions/headrace"
    fish = deb / "share/fish/vendor_completions.d/headrace.fish"
    zsh = deb / "share/zsh/vendor-completions/_headrace"

    def offers(line):
        words = f"COMP_WORDS=({line}); COMP_CWORD={line.count(' ')}"
        in_bash = output("bash", "-c", f". {bash}; {words}; _headrace; echo ${{COMPREPLY[@]}}")
        in_fish = output("fish", "--no-config", "-c", f"source {fish}; complete -C '{line}'")
        assert set(in_bash.split()) == {each.split()[0] for each in in_fish.splitlines()}
        return set(in_bash.split())

    assert offers("headrace qu") == {"quantize"}
    assert offers("headrace run m --norms r") == {"raw"}
    for name in re.findall(r"^  ([a-z]+) ", headrace("--help").stdout, re.MULTILINE):
        listed = re.findall(r"^  (?:-., )?(--\S+)", headrace(name, "--help").stdout, re.MULTILINE)
        assert offers(f"headrace {name} m --") == set(listed) <= flags_in(page)
        show = f"_arguments() {{ print -l -- $@ }}; words=(headrace {name} -); CURRENT=3; . {zsh}"
        assert set(re.findall(r"^(--[a-z-]+)\[", output("zsh", "-fc", show), re.M)) == set(listed)


def test_systemd_accepts_the_unit(deb, tmp_path):
    unit = (deb / "lib/systemd/system/headrace@.service").read_text()
    path = tmp_path / "headrace@one.service"
    path.write_text(unit.replace("ExecStart=", f"ExecStart={deb}/bin/"))
    assert not output("systemd-analyze", "verify", "--man=no", path)
