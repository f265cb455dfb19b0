#!/usr/bin/env python3
"""Times headrace on a graphics card beside a CUDA build of llama.cpp, in turns. Drafting is off.

whole  Everything is in VRAM.
split  Both engines get --vram, and the rest is in RAM. llama.cpp gets the fewest layers of experts
       on the CPU that fit: with a small batch for decode, and with a large one for prefill.
disk   headrace also gets --mem, and is held to the limits that the disk sets.

Where experts are split, both sides decode the same greedy text. Each run's peak of VRAM is read
from the driver, so nothing else may use the card.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from compare import OURS, Engines, Rates, headrace, interleave, print_limit, print_table
from programs import add_headrace_options, run

T = TypeVar("T")
PEER = "llama.cpp"
USED = "nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"


def with_peak(work: Callable[[], T]) -> tuple[T, int]:
    """Also returns the most that the card held meanwhile, in bytes."""
    before = int(run(*USED).stdout.split()[0])
    with subprocess.Popen([*USED, "--loop-ms=50"], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            result = work()
        finally:
            watcher.terminate()
        readings = [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]
    return result, (max(readings, default=before) - before) << 20


class Race:
    def __init__(self, args: argparse.Namespace, *limits: object) -> None:
        self.args = args
        self.limits = "--device", "cuda", "--draft", "off", *limits
        self.plan = headrace(args, "inspect", *self.limits)
        self.reports: dict[str, Any] = {}
        self.peaks: dict[str, int] = {}
        self.texts: set[str] = set()

    def ours(self, command: str, *words: object) -> Any:
        report, peak = with_peak(lambda: headrace(self.args, command, *words, *self.limits))
        self.peaks[OURS] = max(peak, self.peaks.get(OURS, 0))
        self.reports[command] = report
        return report

    def our_prefill(self) -> Rates:
        work = "--prompt", self.args.prompt, "--gen", 0, "--reps", self.args.reps
        return {"prefill": self.ours("bench", *work)["prefill_tok_s"]}

    def our_decode(self, *options: object) -> Rates:
        report = self.ours("run", "--raw", "-p", "a", "-n", self.args.gen, "--temp", 0, *options)
        self.texts.add(re.sub(r"[^!-~]", "", report["text"]))
        return {"decode": report["decode_tok_s"]}

    def peer(self, program: str, *words: object) -> subprocess.CompletedProcess[str]:
        args = self.args
        common = "-m", args.model, "-t", args.threads, "-ngl", 99, "-fa", "on"
        done, self.peaks[program] = with_peak(lambda: run(args.llama / program, *common, *words))
        return done

    def their_bench(self, *options: object) -> Rates:
        """The best of its tests, for each stage."""
        args, rates = self.args, {}
        work = "-p", args.prompt, "-n", 0, "-b", args.prompt, "-r", args.reps, "-o", "json"
        tests = json.loads(self.peer("llama-bench", *work, *options).stdout)
        for test in sorted(tests, key=lambda test: statistics.median(test["samples_ts"])):
            rates["decode" if test["n_gen"] else "prefill"] = statistics.median(test["samples_ts"])
        return rates

    def their_prefill(self, layers: int) -> Rates:
        return self.their_bench("-ub", self.args.prompt, "-ncmoe", layers, "-mmp", 0)

    def their_decode(self, layers: int) -> Rates:
        work = "-p", "a", "-n", self.args.gen, "--temp", 0, "-c", self.args.gen + 256, "-ub", 64
        flags = "-no-cnv", "--no-display-prompt", "--no-mmap", "-fit", "off", "-ncmoe", layers
        done = self.peer("llama-completion", *work, *flags)
        self.texts.add(re.sub(r"[^!-~]", "", done.stdout))
        rate = re.search(r": +eval time .* ([\d.]+) tokens per second", done.stderr)
        if not rate:
            sys.exit("llama-completion printed no 'eval time'")
        return {"decode": float(rate[1])}

    def fewest_layers(self, program: str, measure: Callable[[int], Rates]) -> int:
        """From one trial: each layer that moves takes its experts with it."""
        plan = self.plan
        layer = plan["expert_bytes"] / plan["layers"]
        trial = plan["layers"] - int(plan["vram_cache_bytes"] / layer)
        measure(trial)
        excess = self.peaks[program] - plan["vram_budget_bytes"]
        return int(min(trial + math.ceil(excess / layer), plan["layers"]))

    def finish(self, engines: Engines) -> Rates:
        medians = interleave(engines, self.args.runs)
        print(
            f"\n{self.plan['card']}, {self.args.threads} threads, median of {self.args.runs} runs"
        )
        print(f"{self.args.model.name}: prefill of {self.args.prompt}, decode of {self.args.gen}")
        print_table(medians)
        for name, peak in self.peaks.items():
            print(f"Peak VRAM of {name}: {peak >> 20} MiB")
        for stage, command in ("prefill", "bench"), ("decode", "run"):
            self.print_hits(stage, self.reports[command])
        if len(self.texts) > 1:
            print("The runs decoded different texts")
        print_limit(
            "VRAM", self.plan["vram_bytes_s"], self.plan["token_bytes"], medians[OURS]["decode"]
        )
        return medians[OURS]

    @staticmethod
    def print_hits(stage: str, report: Any) -> None:
        on_card, hits, misses = (
            report[f"{stage}_{name}"] for name in ("vram_hits", "expert_hits", "expert_misses")
        )
        if total := hits + misses:
            shares = on_card / total, (hits - on_card) / total, misses / total
            print("Experts in {}: {:.1%} from VRAM, {:.1%} RAM, {:.1%} disk".format(stage, *shares))


def whole(args: argparse.Namespace) -> None:
    race = Race(args)
    engines: Engines = {OURS: lambda: race.our_prefill() | race.our_decode("--ignore-eos")}
    if args.llama:
        batches = f"{args.prompt // 2},{args.prompt}"
        engines[PEER] = partial(race.their_bench, "-n", args.gen, "-ub", batches)
    race.finish(engines)


def split(args: argparse.Namespace) -> None:
    race = Race(args, "--vram", args.vram)
    engines: Engines = {OURS: lambda: race.our_prefill() | race.our_decode()}
    if args.llama:
        prefill, decode = args.n_cpu_moe or (
            race.fewest_layers("llama-bench", race.their_prefill),
            race.fewest_layers("llama-completion", race.their_decode),
        )
        print(f"llama.cpp: --n-cpu-moe {prefill} for prefill, {decode} for decode")
        engines[PEER] = lambda: race.their_prefill(prefill) | race.their_decode(decode)
    race.finish(engines)


def disk(args: argparse.Namespace) -> None:
    race = Race(args, "--vram", args.vram, "--mem", args.mem)
    plan = race.plan
    held = min(plan["vram_cache_bytes"] + plan["cache_bytes"], plan["expert_bytes"])
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace")

        def ours() -> Rates:
            trace.unlink(missing_ok=True)
            return race.our_prefill() | race.our_decode("--trace", trace)

        rates = race.finish({OURS: ours})
        percent = round(100 * held / plan["expert_bytes"])
        table = run(args.headrace.parent / "bench_replay", trace, percent).stdout
    missed = 1 - float(table.splitlines()[-1].split("|")[3].strip(" %")) / 100
    print(f"Peak RSS: {max(r['peak_rss_bytes'] for r in race.reports.values()) >> 20} MiB")
    print(
        f"One LRU cache of {percent}% of the experts, as large as both tiers, misses {missed:.1%}"
    )
    rate, prefill = plan["disk_bytes_s"], race.reports["bench"]
    uncached = (
        prefill["prefill_expert_misses"] * plan["expert_bytes"] / plan["layers"] / plan["experts"]
    )
    print_limit("Decode's disk", rate, missed * plan["token_expert_bytes"], rates["decode"])
    print_limit("Prefill's disk", rate, uncached / prefill["prefill_tokens"], rates["prefill"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    settings = {setting.__name__: setting for setting in (whole, split, disk)}
    parser.add_argument("setting", choices=settings)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--n-cpu-moe", type=int, nargs=2, help="for prefill and decode, if known")
    parser.add_argument("--vram", default="8G")
    parser.add_argument("--mem", default="6G")
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--gen", type=int, default=256)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--reps", type=int, default=3, help="of the prompt, within a run")
    parser.add_argument("--runs", type=int, default=3)
    add_headrace_options(parser)
    args = parser.parse_args()
    settings[args.setting](args)


if __name__ == "__main__":
    main()
