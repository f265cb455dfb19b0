#!/usr/bin/env python3
"""Prunes a model to 75, 62 and 50% of its experts, and prints what each ranking costs.

    bench/pruning.py model.gguf calibration.txt unseen.txt [--heal] [-- flags for headrace]

KL is measured from the whole model, on the unseen text. One pruned copy at a time lies in TMPDIR.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from programs import add_headrace_options, run

SHARES = [0.75, 0.625, 0.5]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("calibration")
    parser.add_argument("unseen")
    parser.add_argument("flags", nargs="*")
    add_headrace_options(parser)
    parser.add_argument("--calibration-tokens", default="2048")
    parser.add_argument("--unseen-tokens", default="1024")
    parser.add_argument("--chunk", default="512")
    parser.add_argument("--ranks", default="contribution,frequency,chance")
    parser.add_argument("--heal", action="store_true", help="also heal the first ranking")
    args = parser.parse_intermixed_args()

    def headrace(*words: Any) -> Any:
        return json.loads(
            run(args.headrace, *words, "--isa", args.isa, *args.flags, "--json").stdout
        )

    def show(keep: int, rank: str, scores: dict[str, float]) -> None:
        kl = "0" if "kl_mean" not in scores else "{kl_mean:.4f} ± {kl_mean_se:.4f}".format(**scores)
        cells = [f"{keep} ({keep / experts:.0%})", rank, kl, f"{scores.get('top1', 1):.1%}"]
        print("|", " | ".join(cells), "| {ppl:.2f} ± {ppl_se:.2f} |".format(**scores), flush=True)

    calibration = ["-f", args.calibration, "-n", args.calibration_tokens, "--chunk", args.chunk]
    unseen = ["-f", args.unseen, "-n", args.unseen_tokens, "--chunk", args.chunk]
    ways = {rank: ["--rank", rank] for rank in args.ranks.split(",")}
    if args.heal:
        ways["healed"] = [*next(iter(ways.values())), "--heal"]
    experts = headrace("inspect", args.model)["experts"]

    print("| Experts | Ranking | KL | Top-1 | Perplexity |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        logits, pruned = Path(folder, "logits.npy"), Path(folder, "pruned.gguf")
        show(experts, "", headrace("eval", args.model, *unseen, "--logits-out", logits))
        for keep in (round(share * experts) for share in SHARES):
            for name, way in ways.items():
                headrace("prune", args.model, "--keep", keep, *way, *calibration, "-o", pruned)
                show(keep, name, headrace("eval", pruned, *unseen, "--logits-ref", logits))
                pruned.unlink()


if __name__ == "__main__":
    main()
