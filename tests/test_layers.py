"""Includes point one way, and only two rooms know that the system is Linux."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent

# A room may include its own headers and those of the floors below it.
FLOORS = [
    {"base"},
    {"quant", "io"},
    {"format"},
    {"store"},
    {"backend"},
    {"model", "text", "media"},
    {"runtime"},
    {"shrink"},
]
FLOOR_OF = {room: height for height, rooms in enumerate(FLOORS) for room in rooms}

SUFFIXES = ".c", ".h", ".cu", ".cuh"
LINUX = re.compile(
    r"<(linux/\w+|liburing|malloc|sched|sys/(auxv|epoll|eventfd|inotify|prctl|random|sendfile"
    r"|signalfd|syscall|sysinfo|timerfd|vfs))\.h>|\"/(proc|sys)/|\b(O_DIRECT|O_TMPFILE|O_PATH"
    r"|MADV_\w+|MAP_HUGE\w+|MAP_POPULATE)\b|\b(copy_file_range|fallocate|memfd_create|mremap"
    r"|readahead|renameat2|splice|statx|sync_file_range|syscall)\("
)


def sources(*folders):
    found = [
        path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in SUFFIXES
    ]
    assert found
    return [(path.relative_to(ROOT), path.read_text()) for path in found]


def includes(text):
    return re.findall(r'^\s*#\s*include\s*["<]([^">]+)', text, re.MULTILINE)


def room_of(header):
    room = header.partition("/")[0]
    return room if (ROOT / "src" / header).is_file() else None


def test_a_room_includes_only_the_floors_below_it():
    wrong = [
        f"{path} includes {header}"
        for path, text in sources("src")
        for header in includes(text)
        if ".." in header
        or (
            room_of(header) not in (None, path.parts[1])
            and FLOOR_OF[room_of(header)] >= FLOOR_OF[path.parts[1]]
        )
    ]
    assert not wrong


def test_programs_and_the_public_header_include_no_room():
    wrong = [
        f"{path} includes {header}"
        for path, text in sources("apps", "examples", "include")
        for header in includes(text)
        if room_of(header) or "src/" in header
    ]
    assert not wrong


def test_linux_is_known_only_to_base_and_io():
    wrong = [
        f"{path} uses {found[0]}"
        for path, text in sources("src", "apps", "examples")
        for found in LINUX.finditer(text)
        if path.parts[1] not in ("base", "io")
    ]
    assert not wrong
