#!/usr/bin/env python3
"""Times a cold start to the first token, beside a plain read of as many bytes of the model.

The plain read is direct and sequential, on eight threads, into as much new memory as the run used.
New memory counts because a virtual machine may hand it out more slowly than its disk reads.
"""

import argparse
import json
import mmap
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from programs import add_headrace_options, run

PIECE = 2 << 20


def read_seconds(model: Path, size: int, memory_bytes: int) -> float:
    start = time.perf_counter()
    file = os.open(model, os.O_RDONLY | os.O_DIRECT)
    slots = memory_bytes // PIECE
    with mmap.mmap(-1, slots * PIECE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)

        def read(piece: int) -> int:
            at = piece % slots * PIECE
            with memoryview(memory)[at : at + PIECE] as slot:
                return os.preadv(file, [slot], piece * PIECE)

        with ThreadPoolExecutor(8) as pool:
            sum(pool.map(read, range(size // PIECE)))
        seconds = time.perf_counter() - start
    os.close(file)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file that is larger than --mem")
    add_headrace_options(parser)
    parser.add_argument("--mem", default="6G")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    work = "--raw", "-p", "Why is the sky blue?", "-n", 1, "--mem", args.mem, "--isa", args.isa
    ours, plain = [], []
    for _ in range(args.runs):
        report = json.loads(run(args.headrace, "run", args.model, *work, "--json").stdout)
        ours.append(report["first_token_seconds"])
        plain.append(read_seconds(args.model, report["disk_bytes"], report["peak_rss_bytes"]))
        print(
            f"{report['disk_bytes'] / 1e9:.1f} GB: {ours[-1]:.2f} s, plain read {plain[-1]:.2f} s"
        )
    first, read = statistics.median(ours), statistics.median(plain)
    print(f"Medians: {first:.2f} s and {read:.2f} s, a ratio of {first / read:.2f}")


if __name__ == "__main__":
    main()
