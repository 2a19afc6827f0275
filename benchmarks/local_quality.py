"""Held-out loss of the local methods against three controls, on the characters of a text.

    python benchmarks/local_quality.py tinyshakespeare.txt --results runs.jsonl

Every row gets the same batches, steps and schedule. The two named "default" get no settings. The others get the same
sweep on the first seed: three rates a factor of two apart, and up to two more while the best is at an edge. The best
rate is then run on the other seeds. Runs that `--results` already holds are not repeated.
"""

import argparse
import json
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torch import nn

import altopt
from altopt.cli.text import byte_tokens
from altopt.cli.tiny_model import TinyModel
from altopt.local.language import shuffle_tokens

BLOCKS, WIDTH, ROWS, LENGTH = 4, 64, 16, 32
SEEDS = (0, 1, 2)
MOST_RATES = 5
LAST_STEPS = 100
"""Cosines are averaged over these."""


def loss_of(model, ids):
    return nn.functional.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


class Backpropagation:
    """A control, with the local methods' decay and clipping."""

    def __init__(self, trained_parts, model, rate):
        self.model, self.metrics = model.requires_grad_(False), {}
        self.params = list(nn.ModuleList(trained_parts(model)).requires_grad_().parameters())
        self.optimizers = [torch.optim.AdamW(self.params, rate, weight_decay=0.01, fused=True)]

    def step(self, batch):
        loss_of(self.model, batch["input_ids"]).backward()
        nn.utils.clip_grad_norm_(self.params, 1.0)
        self.optimizers[0].step()
        self.optimizers[0].zero_grad()


def synthetic_gradients(synthesizer, model, rate):
    return altopt.SyntheticGradients(model, {"synthesizer": synthesizer, "main_learning_rate": rate})


def forward_forward(model, rate):
    return altopt.ForwardForward(model, {"learning_rate": rate, "head_learning_rate": 3e-2})


METHODS = {
    "backpropagation": (partial(Backpropagation, lambda model: [model]), 5e-3),
    "last-block": (partial(Backpropagation, lambda model: [model.h[-1], model.ln_f, model.lm_head]), 1e-2),
    "head-only": (partial(Backpropagation, lambda model: [model.ln_f, model.lm_head]), 1.5e-2),
    "synthetic-head": (partial(synthetic_gradients, "head"), 1e-2),
    "synthetic-mlp": (partial(synthetic_gradients, "mlp"), 5e-3),
    "synthetic-label": (partial(synthetic_gradients, "label"), 5e-3),
    "forward-forward": (forward_forward, 1.5e-3),
    "default-synthetic": (lambda model, _: altopt.SyntheticGradients(model), None),
    "default-forward-forward": (lambda model, _: altopt.ForwardForward(model), None),
}
"""How to prepare each row, and the rate in the middle of its sweep, if it has one."""
CONTROLS = {"default-synthetic": "last-block", "default-forward-forward": "head-only"}


def run(prepare, tokens, rate, seed, steps):
    """Train on the first 90% of `tokens`, and measure on the rest."""
    train, rest = tokens.tensor_split([len(tokens) * 9 // 10])
    held_out = rest[: len(rest) // LENGTH * LENGTH].view(-1, LENGTH)
    torch.manual_seed(seed)
    model = TinyModel(int(tokens.max()) + 1, LENGTH, WIDTH, BLOCKS)
    for embedding in (model.wte, model.wpe):
        nn.init.normal_(embedding.weight)  # torch's default.
    method, draws, cosines = prepare(model, rate), torch.Generator().manual_seed(seed), defaultdict(list)

    def schedule(step):
        return min(1.0, (step + 1) / (0.1 * steps), (steps - step) / (0.3 * steps))

    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, schedule) for optimizer in method.optimizers]
    for _ in range(steps):
        starts = torch.randint(len(train) - LENGTH, (ROWS, 1), generator=draws)
        method.step({"input_ids": train[starts + torch.arange(LENGTH)]})
        for scheduler in schedulers:
            scheduler.step()
        for name, value in method.metrics.items():
            if name.endswith("cosine"):
                cosines[name].append(value)
    with torch.no_grad():
        figures = {"loss": sum(loss_of(model, ids).item() * len(ids) for ids in held_out.split(64)) / len(held_out)}
    if isinstance(method, altopt.ForwardForward):
        real, shuffled = (
            torch.cat([method.goodness({"input_ids": ids}) for ids in rows.split(64)])
            for rows in (held_out, shuffle_tokens(held_out, None, draws))
        )
        figures["ranked above shuffle"] = (real > shuffled).float().mean().item()
    return figures | {name: statistics.fmean(values[-LAST_STEPS:]) for name, values in cosines.items()}


def tuned(name, tokens, steps, results):
    """The figures of each seed at the method's best rate."""
    prepare, guess = METHODS[name]
    done = [json.loads(line) for line in results.read_text().splitlines()] if results and results.exists() else []

    def figures_at(rate, seed):
        key = {"method": name, "rate": rate, "seed": seed, "steps": steps, "tokens": len(tokens)}
        figures = next((entry["figures"] for entry in done if entry["key"] == key), None)
        if figures is None:
            figures = run(prepare, tokens, rate, seed, steps)
            if results:
                with results.open("a") as file:
                    print(json.dumps({"key": key, "figures": figures}), file=file)
        return figures

    if guess is None:
        print(f"{name}:")
        return [figures_at(None, seed) for seed in SEEDS]
    sweep = {rate: figures_at(rate, SEEDS[0]) for rate in (guess / 2, guess, guess * 2)}
    while True:
        best = min(sweep, key=lambda rate: sweep[rate]["loss"])
        untried = [rate for rate in (best / 2, best * 2) if rate not in sweep]
        if not untried or len(sweep) == MOST_RATES:
            break
        sweep[untried[0]] = figures_at(untried[0], SEEDS[0])
    losses = ", ".join(f"{rate:g} -> {sweep[rate]['loss']:.4f}" for rate in sorted(sweep))
    print(f"{name}: {losses}; best {best:g}" + (" (at the edge of the sweep)" if untried else ""))
    return [sweep[best], *(figures_at(best, seed) for seed in SEEDS[1:])]


def show(what, value, bar, met):
    print(f"{what:<58}{value:8.4f}   bar: {bar}: {'met' if met else 'MISSED'}")


def report_bars(means):
    loss = {name: figures["loss"] for name, figures in means.items()}
    best = min(value for name, value in loss.items() if name.startswith("synthetic"))
    closed = (loss["last-block"] - best) / (loss["last-block"] - loss["backpropagation"])
    show("best synthesizer: share of the gap to backpropagation", closed, "at least 0.5", closed >= 0.5)
    for name, cosine in means["synthetic-mlp"].items():
        if name.endswith("cosine"):
            show(f"synthetic-mlp: {name}", cosine, "above 0.3", cosine > 0.3)
    for name in ("synthetic-mlp", "forward-forward"):
        gain = loss["head-only"] - loss[name]
        show(f"{name}: loss below head-only by", gain, "above 0", gain > 0)
    ranked = means["forward-forward"]["ranked above shuffle"]
    show("forward-forward: ranked above shuffle", ranked, "at least 0.9", ranked >= 0.9)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--results", type=Path, help="a file that keeps each finished run")
    args = parser.parse_args()
    torch.set_num_threads(1)
    tokens, means = byte_tokens(args.text.read_text(encoding="utf-8")), {}
    for name in args.methods:
        by_seed = tuned(name, tokens, args.steps, args.results)
        means[name] = {figure: statistics.fmean(each[figure] for each in by_seed) for figure in by_seed[0]}
        for figure, mean in means[name].items():
            seeds = ", ".join(f"{each[figure]:.4f}" for each in by_seed)
            print(f"    {figure:<22}{mean:.4f}  ({seeds})", flush=True)
    for name, control in CONTROLS.items():
        if {name, control} <= means.keys():
            gain = means[control]["loss"] - means[name]["loss"]
            show(f"{name}: loss below {control} by", gain, "above 0", gain > 0)
    if set(means) == set(METHODS):
        report_bars(means)


if __name__ == "__main__":
    main()
