"""Held-out loss from scratch of AdamW, galore-torch, apollo-torch and altopt's classes, each at its best rate.

    python -m benchmarks.quality tinyshakespeare.txt

It takes one to three hours of one core, a quarter of it for the closer look at the residual.
Each run is added to the results file as it ends, and is not repeated.
"""

import argparse
import hashlib
import json
import math
from pathlib import Path

import torch

from benchmarks.quality_report import bars, muon_bars, residual_table, save_plot, table
from benchmarks.quality_runs import (
    ADAMW,
    CONTESTANTS,
    MUON_CONTESTANTS,
    PLAIN,
    RESIDUAL,
    Contestant,
    run,
)
from benchmarks.quality_tasks import from_scratch

_PARTS = ["galore", "residual", "muon"]
_MOST_RATES = 8
_RESIDUAL_SEEDS = 10  # The share of a small gap needs more than three.
_RESIDUAL_GAPS = (50, 200)  # That of the other runs, and the default.
_FIRST_GUESS = {ADAMW.method: 1, "apollo-torch": 4}  # Times AdamW's rate: low-rank updates are shorter.


class Sweep:
    def __init__(self, text, path):
        self.task = from_scratch(text)
        self._path = path
        self._labels = {"data": hashlib.sha256(text.encode()).hexdigest()[:12], "steps": self.task.steps}
        lines = path.read_text().splitlines() if path.exists() else []
        self._saved = [json.loads(line) for line in lines]

    def result(self, contestant, rate, seed):
        key = self._labels | contestant._asdict() | {"rate": rate, "seed": seed}
        for record in self._saved:
            if key.items() <= record.items():
                return record
        record = key | run(contestant, self.task, rate, seed)
        self._saved.append(record)
        with self._path.open("a") as file:
            print(json.dumps(record), file=file)
        print(f"{self.task.title}: {contestant}, rate {rate:g}, seed {seed}: {record['loss']:.4f}", flush=True)
        return record

    def best_rate(self, contestant):
        """Of three rates a factor of two apart, and further ones while the best is on an edge."""

        def loss(rate):
            value = self.result(contestant, rate, seed=0)["loss"]
            return value if math.isfinite(value) else math.inf

        middle = self.task.rate * _FIRST_GUESS.get(contestant.method, 2)
        rates = [middle / 2, middle, middle * 2]
        while (best := min(rates, key=loss)) in (min(rates), max(rates)):
            if len(rates) == _MOST_RATES:
                raise RuntimeError(f"{contestant} has no best rate between {min(rates):g} and {max(rates):g}")
            rates.append(best / 2 if best == min(rates) else best * 2)
        return best

    def tuned(self, contestant, seeds=None):
        """A result for each seed. Narrower state repeats the runs of fp32 state, at their best rate."""
        rate = self.best_rate(contestant._replace(bits=32))
        return [self.result(contestant, rate, seed) for seed in range(seeds or self.task.seeds)]


def residual_losses(sweep):
    """By refresh gap: each seed's loss with AdamW, plain GaLore and the residual, at an eighth of the width."""
    return {
        gap: [
            [record["loss"] for record in sweep.tuned(contestant, _RESIDUAL_SEEDS)]
            for contestant in (ADAMW, Contestant(PLAIN, 8, gap=gap), Contestant(RESIDUAL, 8, gap=gap))
        ]
        for gap in _RESIDUAL_GAPS
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a UTF-8 text file of about a megabyte")
    parser.add_argument("--tasks", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--results", type=Path, default=Path("results/quality.jsonl"))
    parser.add_argument("--plot", type=Path, default=Path("results/quality.png"))
    options = parser.parse_args()
    text = options.data.read_text(encoding="utf-8")
    for path in (options.results, options.plot):
        path.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    sweep = Sweep(text, options.results)
    if "galore" in options.tasks:
        results = {contestant: sweep.tuned(contestant) for contestant in CONTESTANTS}
        print(f"\n{table(results)}\n\n{bars(results)}\n", flush=True)
        save_plot(results, options.plot)
    if "residual" in options.tasks:
        print(f"\n{residual_table(residual_losses(sweep))}\n", flush=True)
    if "muon" in options.tasks:
        results = {contestant: sweep.tuned(contestant) for contestant in MUON_CONTESTANTS}
        print(f"\n{table(results)}\n\n{muon_bars(results)}\n", flush=True)


if __name__ == "__main__":
    main()
