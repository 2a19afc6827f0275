"""Does it learn? LoRA on a small pretrained encoder and SST-2, scaled against plain, over learning rates.

    python benchmarks/lora_quality.py DATA --out results.jsonl

DATA holds sst2.train.txt and sst2.dev.txt: a label (0 or 1), a space and a sentence on each line. To be cheap, the
lower blocks run once and only the upper ones get adapters. The head is fitted to the frozen model and then stays
fixed, so the rate that is swept is the adapters' alone. Runs that `--out` has already are not repeated.
"""

import argparse
import copy
import itertools
import json
import math
import random
from pathlib import Path

import peft
import torch
import transformers
from torch import nn

import altopt

ADAM_RATES = [1e-4, 3e-4, 1e-3, 3e-3]
SGD_RATES = [0.01, 0.03, 0.1, 0.3]
OPTIMIZERS = {
    "AdamW": altopt.lora.AdamW,
    "ScaledAdamW": altopt.ScaledAdamW,
    "SGD": altopt.lora.SGD,
    "ScaledSGD": altopt.ScaledSGD,
}
SWEEP = [  # Adapters, optimizer, damping, rates.
    ("LoRA", "AdamW", None, ADAM_RATES),
    ("LoRA", "ScaledAdamW", 1e-6, ADAM_RATES),
    ("LoRA", "ScaledAdamW", 1e-2, ADAM_RATES),
    ("LoRA", "SGD", None, SGD_RATES),
    ("LoRA", "ScaledSGD", 1e-6, SGD_RATES),
    ("LoRA", "ScaledSGD", 1e-2, SGD_RATES),
    ("experts", "ScaledAdamW", 1e-2, ADAM_RATES[1:3]),
    ("experts, weighted", "ScaledAdamW", 1e-2, ADAM_RATES[1:3]),
    ("experts", "ScaledSGD", 1e-2, SGD_RATES[1:3]),
    ("experts, weighted", "ScaledSGD", 1e-2, SGD_RATES[1:3]),
]
BATCH_SIZE = 16
TARGETS = ["query", "key", "value", "dense"]


class Classifier(nn.Module):
    def __init__(self, blocks, width):
        super().__init__()
        self.blocks, self.head = blocks, nn.Linear(width, 2)

    def features(self, hidden):
        with torch.autocast("cpu", torch.bfloat16):
            for block in self.blocks:
                hidden = block(hidden)
        return hidden.float().mean(1)

    def forward(self, hidden):
        return self.head(self.features(hidden))


@torch.no_grad()
def read_batches(path, tokenizer, encoder, most):
    """The encoder's output and the labels, in batches of sentences of one length, which need no padding."""
    rows = [line.split(" ", 1) for line in path.read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    examples = [(tokenizer(text).input_ids, int(label)) for label, text in rows[:most]]
    batches = []
    for _, same in itertools.groupby(sorted(examples, key=lambda each: len(each[0])), lambda each: len(each[0])):
        ids, labels = map(torch.tensor, zip(*same, strict=True))
        hidden = encoder(ids).last_hidden_state
        count = math.ceil(len(ids) / BATCH_SIZE)
        batches += zip(hidden.tensor_split(count), labels.tensor_split(count), strict=True)
    return batches


def fit_head(model, batches):
    with torch.no_grad():
        features = torch.cat([model.features(hidden) for hidden, _ in batches])
    labels = torch.cat([labels for _, labels in batches])
    optimizer = torch.optim.LBFGS(model.head.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = nn.functional.cross_entropy(model.head(features), labels) + 1e-2 * model.head.weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)


@torch.no_grad()
def evaluate(model, batches):
    logits, labels = torch.cat([model(hidden) for hidden, _ in batches]), torch.cat([each for _, each in batches])
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": nn.functional.cross_entropy(logits, labels).item(), "accuracy": accuracy.item()}


def train(base, batches, adapters, optimizer, damping, lr, steps, seed):
    torch.manual_seed(seed)
    model = copy.deepcopy(base)
    if adapters == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=TARGETS))
    else:
        altopt.add_moe_lora(model, TARGETS, num_experts=20, rank=4, top_k=10, riemannian="weighted" in adapters)
    options = {} if damping is None else {"optimizer_reg": damping}
    optimizer = OPTIMIZERS[optimizer](altopt.lora_param_groups(model), lr, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    order = random.Random(seed).sample(batches, len(batches))
    for hidden, labels in itertools.islice(itertools.cycle(order), steps):
        nn.functional.cross_entropy(model(hidden), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("lora_quality.jsonl"))
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--blocks", type=int, default=2, help="how many of the last blocks get adapters")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--sentences", type=int, default=2400, help="the most to take from each file")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    encoder = transformers.AutoModel.from_pretrained(args.model, dtype=torch.bfloat16, attn_implementation="eager")
    blocks = encoder.eval().encoder.layer
    encoder.encoder.layer = blocks[: -args.blocks]
    base = Classifier(blocks[-args.blocks :], encoder.config.hidden_size)
    files = (args.data / "sst2.train.txt", args.data / "sst2.dev.txt")
    training, dev = (read_batches(file, tokenizer, encoder, args.sentences) for file in files)
    fit_head(base, training)
    print("the head alone:", evaluate(base, dev), flush=True)

    done = [json.loads(line) for line in args.out.read_text().splitlines()] if args.out.exists() else []
    for adapters, optimizer, damping, rates in SWEEP:
        for lr in rates:
            run = {"adapters": adapters, "optimizer": optimizer, "damping": damping, "lr": lr}
            run |= {"steps": args.steps, "seed": args.seed}
            label = run | {"model": args.model, "blocks": args.blocks, "sentences": args.sentences}
            result = next((each for each in done if label.items() <= each.items()), None)
            if result is None:
                result = label | evaluate(train(base, training, **run), dev)
                with args.out.open("a") as file:
                    print(json.dumps(result), file=file)
            figures = f"loss {result['loss']:.3f}  accuracy {result['accuracy']:.1%}"
            print(f"{adapters:<18} {optimizer:<12} damping {damping!s:<6} lr {lr:<7g} {figures}", flush=True)


if __name__ == "__main__":
    main()
