"""Held-out loss of a pretrained model under the local methods with no settings, beside AdamW and a control.

    python benchmarks/local_fine_tuning.py distilbert/distilgpt2 tinyshakespeare.txt

The batches and the schedule are those of `altopt compare`. The control is Synthetic Gradients with its predictions
switched off, which freezes all but the last stage and the head.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

import altopt
from altopt.cli.method import Method, Training
from altopt.cli.methods import BASELINE
from altopt.cli.task import pretrained_task
from altopt.cli.training import train


def local(kind, config, model, _):
    method = kind(model, config)
    print(method.config)
    return Training(lambda batches: method.step({"input_ids": batches[0].ids}, batches[0].labels), method.optimizers)


METHODS = {
    "synthetic-gradients": partial(local, altopt.SyntheticGradients, None),
    "frozen-lower-stages": partial(local, altopt.SyntheticGradients, {"prediction_rate_scale": 0}),
    "adamw": BASELINE.prepare,
    "forward-forward": partial(local, altopt.ForwardForward, None),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float, default=2e-4, help="AdamW's rate; the default is tuned for distilgpt2")
    parser.set_defaults(batch=4, length=64, accumulate=1, checkpointing=False, dtype="float32", encoding="utf-8")
    parser.set_defaults(plot=None, json=None)
    options = parser.parse_args()
    task, losses = pretrained_task(options, torch.device("cpu")), {}
    for name in options.methods:
        result = train(Method(name, name, METHODS[name]), task)
        if result.error:
            raise SystemExit(f"{name}: {result.error}")
        losses[name] = result.curve[-1].loss
        print(f"{name}: from {result.curve[0].loss:.4f} to {losses[name]:.4f}", flush=True)
    if {"synthetic-gradients", "frozen-lower-stages"} <= losses.keys():
        gain = losses["frozen-lower-stages"] - losses["synthetic-gradients"]
        print(f"the predictions lower the loss by {gain:.4f}   bar: at least 0: {'met' if gain >= 0 else 'MISSED'}")


if __name__ == "__main__":
    main()
