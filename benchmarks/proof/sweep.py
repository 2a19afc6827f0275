"""Choosing each row's rate on `dev`, and running its seeds on `test`. No stored run is repeated."""

import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.proof import runs

SEEDS = (1, 2)
"""The rates are chosen with the seed 0."""
_MOST_RATES = 7


class Sweep:
    def __init__(self, name, task, path, train):
        """`train` does what `runs.run` does."""
        self.task, self._path, self._train = task, path, train
        self._labels = {"task": name, "data": task.fingerprint}

    def tried(self, row):
        """Runs on `dev` at three rates a factor of two apart, and at further ones while the best is on an edge.

        altopt's rows take the rate that AdamW would get, so their middle is AdamW's best.
        """
        kind = "lora" if runs.ROWS[row].has_adapters else row
        middle = self.task.rates[kind] if kind in self.task.rates else self.best_rate("adamw")
        rates = [middle, middle / 2, middle * 2]
        while True:
            tried = sorted((self._result(row, rate, 0, "dev") for rate in rates), key=lambda each: each["rate"])
            best = _best(tried)
            if min(rates) < best < max(rates):
                return tried
            if len(rates) == _MOST_RATES:
                raise RuntimeError(f"{row} has no best rate between {min(rates):g} and {max(rates):g}")
            rates.append(best / 2 if best == min(rates) else best * 2)

    def best_rate(self, row):
        return _best(self.tried(runs.ROWS[row].rate_of or row))

    def tested(self, row, rate=None):
        return [self._result(row, rate or self.best_rate(row), seed, "test") for seed in SEEDS]

    def _result(self, row, rate, seed, split):
        key = self._labels | {"row": row, "rate": rate, "seed": seed, "split": split}
        stored = map(json.loads, self._path.read_text().splitlines() if self._path.exists() else ())
        if record := next((each for each in stored if key.items() <= each.items()), None):
            return record
        adamw_rate = self.best_rate("adamw") if row != "adamw" else rate
        record = key | self._train(row, self.task, rate, adamw_rate, seed, split)
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        print(record, flush=True)
        return record


def in_new_process(*arguments):
    """`runs.run`, with a peak of memory that is its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([runs.__name__, "torch._dynamo", "transformers.models.llama.modeling_llama"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(runs.run, *arguments).result()


def _best(records):
    return min(records, key=lambda each: each["loss"] if math.isfinite(each["loss"]) else math.inf)["rate"]
