#!/usr/bin/env python3
"""Runs a command while only so many GiB of memory are available, by taking the rest.

That limits the page cache as well, so an engine that maps its file gets no more memory than one
that reads it. Swap must be off.
"""

import argparse
import mmap
import subprocess
import sys
from pathlib import Path

GIB = 1 << 30
SAFE_GIB = 2  # with less, the system itself runs short


def memory_figure(name: str) -> int:
    words = Path("/proc/meminfo").read_text().split()
    return int(words[words.index(f"{name}:") + 1]) * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("leave", type=float, metavar="GIB")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    available = memory_figure("MemAvailable")
    if not SAFE_GIB <= args.leave < available / GIB:
        parser.error(f"leave from {SAFE_GIB} GiB up to the {available / GIB:.1f} available")
    if memory_figure("SwapTotal"):
        sys.exit("swap is on, so memory cannot be held: turn it off with swapoff -a")

    # Should memory run out, this process is the one to go.
    Path("/proc/self/oom_score_adj").write_text("1000")
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    with mmap.mmap(-1, available - int(args.leave * GIB), flags):
        try:
            return subprocess.call([args.program, *args.arguments])
        except OSError as error:
            sys.exit(f"cannot run {args.program}: {error.strerror}")


if __name__ == "__main__":
    sys.exit(main())
