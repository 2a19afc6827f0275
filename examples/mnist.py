"""Train a classifier on MNIST with Forward-Forward, Synthetic Gradients or, to compare, backpropagation.

    python examples/mnist.py mnist.npz forward-forward

The file holds `x_train`, `y_train`, `x_test` and `y_test`, as Keras's mnist.npz does. MNIST is by Yann LeCun, Corinna
Cortes and Christopher Burges, from NIST's labelled digits.
"""

import argparse
import itertools
import time

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import altopt

BATCH = 100
DEFAULTS = {
    "forward-forward": {"widths": [500, 500], "epochs": 40},
    "synthetic-gradients": {"widths": [256] * 3, "epochs": 15},
    "backpropagation": {"widths": [256] * 3, "epochs": 15},
}


def network(widths, batch_norm):
    layers = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise([28 * 28, *widths]):
        layers += [nn.Linear(inputs, outputs), *([nn.BatchNorm1d(outputs)] if batch_norm else []), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10))


class Backpropagation:
    def __init__(self, model):
        self.model, self.optimizers = model, [torch.optim.AdamW(model.parameters(), fused=True)]

    def step(self, images, labels):
        loss = nn.functional.cross_entropy(self.model.train()(images), labels)
        loss.backward()
        self.optimizers[0].step()
        self.optimizers[0].zero_grad()
        return loss.item()

    @torch.no_grad()
    def predict(self, images):
        return self.model.eval()(images)


def method_for(name, widths, plain):
    if name == "forward-forward":  # It normalises each block's input itself.
        return altopt.ForwardForward(network(widths, batch_norm=False))
    model = network(widths, batch_norm=not plain)
    return altopt.SyntheticGradients(model) if name == "synthetic-gradients" else Backpropagation(model)


def train(method, images, labels, epochs, plain):
    steps, scheduled = epochs * -(-len(images) // BATCH), [] if plain else method.optimizers
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda n: min(1, 2 - 2 * n / steps)) for each in scheduled]
    batches = (rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(BATCH))
    for rows in (progress := tqdm(batches, total=steps, unit="step", disable=None)):
        progress.set_postfix(loss=f"{method.step(images[rows], labels[rows]):.3f}", refresh=False)
        for schedule in schedules:
            schedule.step()


def error_of(method, images, labels):
    return (torch.cat([method.predict(part).argmax(1) for part in images.split(1000)]) != labels).float().mean()


def read(path, validate):
    with np.load(path) as file:
        train, test = (
            (torch.from_numpy(file[f"x_{part}"]) / 255, torch.from_numpy(file[f"y_{part}"]).long())
            for part in ("train", "test")
        )
    return ([each[:-10000] for each in train], [each[-10000:] for each in train]) if validate else (train, test)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("method", choices=DEFAULTS)
    parser.add_argument("--widths", type=int, nargs="+")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--plain", action="store_true", help="use no batch norm and no schedule")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validate", action="store_true", help="hold out 10,000 training images, to choose settings")
    parser.set_defaults(**DEFAULTS[parser.parse_args().method])
    options = parser.parse_args()
    try:
        training, held_out = read(options.file, options.validate)
    except (OSError, KeyError, ValueError) as reason:
        parser.error(f"cannot read {options.file} as MNIST: {reason}")
    torch.manual_seed(options.seed)
    method, start = method_for(options.method, options.widths, options.plain), time.perf_counter()
    train(method, *training, options.epochs, options.plain)
    error, part = error_of(method, *held_out), "validation" if options.validate else "test"
    print(f"{options.method}: {error:.2%} {part} error, in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
