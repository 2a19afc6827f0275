"""Scaled LoRA against plain LoRA on Advising: each over five rates on `dev`, and with no settings on `test`.

    python -m benchmarks.lora_quality DATA [--results runs.jsonl]

`DATA` is as for `benchmarks.proof`. A run is 20 steps at a constant rate, without warm-up or clipping, which would
hide how an optimizer takes a rate. To be cheap, the sweep adapts only the last 8 of the 30 blocks; the runs with no
settings adapt all. Stored runs are not repeated, so delete a row's lines when its method changes.
"""

import argparse
import functools
import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import peft
import torch
from peft.helpers import disable_input_dtype_casting

import altopt
from benchmarks.proof.runs import score
from benchmarks.proof.tasks import IGNORED, advising

STEPS, RANK, ALPHA, EXPERTS = 20, 16, 8, 4
RATES = [float(f"{digit}e{power}") for power in range(-5, 3) for digit in (1, 3)]
RATES_TRIED, BLOCKS_SWEPT = 5, 8
SEEDS = (1, 2)
"""The sweep has the seed 0."""
BAR = 1.02


def lora(model):
    peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))


def experts(model):
    """They have as many weights as the LoRA, but for their gates."""
    altopt.add_moe_lora(model, "all-linear", num_experts=EXPERTS, rank=RANK // EXPERTS, alpha=ALPHA)


class Row(NamedTuple):
    add_adapters: Callable
    optimizer: Callable
    first_rate: float


ROWS = {
    "AdamW": Row(lora, torch.optim.AdamW, 1e-2),
    "ScaledAdamW": Row(lora, altopt.ScaledAdamW, 1e-2),
    "ScaledAdamW, experts": Row(experts, altopt.ScaledAdamW, 1e-2),
    "ScaledAdamW, damping 0.01": Row(lora, functools.partial(altopt.ScaledAdamW, optimizer_reg=0.01, eps=1e-8), 1e-2),
    "SGD": Row(lora, torch.optim.SGD, 0.3),
    "ScaledSGD": Row(lora, altopt.ScaledSGD, 1.0),
    "ScaledSGD, damping 0.01": Row(lora, functools.partial(altopt.ScaledSGD, optimizer_reg=0.01), 0.1),
}


class LowerBlocks(torch.nn.Module):
    """Blocks that get no adapters, since they are no submodules, and so need see each batch only once in all runs."""

    _outputs = {}  # noqa: RUF012

    def __init__(self, blocks):
        super().__init__()
        self._blocks = tuple(blocks)

    @torch.no_grad()
    def forward(self, hidden, **options):
        key = len(self._blocks), hidden.shape, hashlib.sha256(hidden.view(torch.uint8).numpy()).digest()
        if key not in self._outputs:
            self._outputs[key] = functools.reduce(lambda x, block: block(x, **options), self._blocks, hidden)
        return self._outputs[key]


def train(task, row, settings, seed, steps, blocks):
    """The model with its last `blocks` trained, or all if that is None. None if its loss left the finite numbers."""
    torch.manual_seed(seed)
    model = task.model().train()
    for param in model.parameters():  # They were published in bf16. The rotary table must stay fp32.
        param.data = param.data.bfloat16()
    if blocks:
        layers = model.model.layers
        model.model.layers = torch.nn.ModuleList([LowerBlocks(layers[:-blocks]), *layers[-blocks:]])
    row.add_adapters(model)
    optimizer = row.optimizer(altopt.lora_param_groups(model), **settings)
    for ids, labels, positions in task.batches(seed)[:steps]:
        labelled = (labels[0, 1:] != IGNORED).nonzero()[:, 0]
        # PEFT would widen each input to its adapters' fp32, only for autocast to narrow it again.
        with torch.autocast("cpu", torch.bfloat16), disable_input_dtype_casting(model):
            logits = model(ids, position_ids=positions, logits_to_keep=labelled).logits[0]
        loss = torch.nn.functional.cross_entropy(logits.float(), labels[0, labelled + 1])
        if not loss.isfinite():
            return None
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


class Trial:
    def __init__(self, task, path):
        self._task, self._path, self._data = task, path, task.fingerprint

    def loss(self, row, seed, split, steps=STEPS, blocks=None, **settings):
        """The held-out loss, which is infinite for a run that diverged."""
        run = {"settings": settings, "seed": seed, "steps": steps, "blocks": blocks}
        key = {"data": self._data, "row": row, **run, "split": split}
        stored = map(json.loads, self._path.read_text().splitlines() if self._path.exists() else ())
        if not (record := next((each for each in stored if key.items() <= each.items()), None)):
            model = train(self._task, ROWS[row], **run)
            loss = math.inf if model is None else score(model, self._task, split)[0]
            record = key | {"loss": loss if math.isfinite(loss) else None}
            with self._path.open("a") as file:
                print(json.dumps(record), file=file)
        return math.inf if record["loss"] is None else record["loss"]

    def untrained(self):
        return self.loss("AdamW", 0, "dev", steps=0, blocks=BLOCKS_SWEPT)

    def sweep(self, row):
        """The loss at neighbouring rates. Each new one is on the side that is nearer the best, or else above."""
        tried = [ROWS[row].first_rate]
        while True:
            losses = {rate: self.loss(row, 0, "dev", blocks=BLOCKS_SWEPT, lr=rate) for rate in tried}
            if len(tried) == RATES_TRIED:
                return losses
            # Runs that did harm all count alike, so that the lowest rate is the best of those.
            capped = [min(loss, self.untrained()) for loss in losses.values()]
            is_low = capped.index(min(capped)) < (len(tried) - 1) / 2
            tried = sorted([*tried, RATES[RATES.index(tried[0]) - 1 if is_low else RATES.index(tried[-1]) + 1]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    trial = Trial(advising(options.data), options.results)

    print(f"dev, untrained: {trial.untrained():.3f}", flush=True)
    for row in ROWS:
        cells = (f"{loss:.3f} at {rate:g}" for rate, loss in trial.sweep(row).items())
        print(f"dev, {row}: {', '.join(cells)}", flush=True)
    losses = {row: [trial.loss(row, seed, "test") for seed in SEEDS] for row in ("AdamW", "ScaledAdamW")}
    for row, each in losses.items():
        print(f"test, {row} with no settings: {mean(each):.3f}, the mean of {each}")
    ratio = mean(losses["ScaledAdamW"]) / mean(losses["AdamW"])
    print(f"ScaledAdamW / AdamW: {ratio:.3f}, where the bar is {BAR}: {'met' if ratio <= BAR else 'MISSED'}")


if __name__ == "__main__":
    main()
