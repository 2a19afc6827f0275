"""Fine-tune a small pretrained encoder on SST-2 with `VcasTrainer`'s defaults, beside exact training, on one thread.

    python benchmarks/vcas_sst2.py DATA_FOLDER

The folder holds sst2.train.txt, sst2.dev.txt and sst2.test.txt: on each line a label, a space and a sentence.
Each method has a process of its own. They take their steps in turn, so that a busy machine slows them alike.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import torch
import transformers

from altopt.vcas import VcasTrainer


def read(path, tokenizer):
    lines = [line.split(" ", 1) for line in path.read_text(encoding="utf-8").splitlines()]
    return [{**tokenizer(text, truncation=True, max_length=64), "label": int(label)} for label, text in lines]


def accuracy(model, examples, collator):
    ordered, right = sorted(examples, key=lambda example: len(example["input_ids"])), 0
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(ordered, 64, collate_fn=collator):
            right += int((model.eval()(**batch).logits.argmax(-1) == batch["labels"]).sum())
    return 100 * right / len(ordered)


class Probe(transformers.TrainerCallback):
    """Measures, at three points of a run, the variance that is really added. Its time is not counted."""

    def __init__(self, trainer, examples, batch_size):
        self.trainer, self.examples, self.batch_size, self.shares, self.seconds = trainer, examples, batch_size, [], 0.0

    def on_step_end(self, args, state, control, model, **_):
        if args.max_steps < 0 and state.global_step in {state.max_steps * tenths // 10 for tenths in (1, 5, 9)}:
            self.seconds -= time.process_time()
            scheme, rows = self.trainer.sample_scheme, random.Random(state.global_step)
            scheme.args.cal_var_m = 3
            batches = (self.trainer.data_collator(rows.sample(self.examples, self.batch_size)) for _ in range(3))
            logs = scheme.adapt(lambda batch: model(**batch).loss, batches)
            self.shares.append({key: logs[key] / logs["sgd_var"] for key in ("act_var", "w_var")})
            self.seconds += time.process_time()


class Turns(transformers.TrainerCallback):
    def __init__(self, own, following):
        self.own, self.following = own, following

    def __enter__(self):
        if not self.own.acquire(timeout=600):
            raise TimeoutError("the other method has stopped")

    def __exit__(self, *_):
        self.following.release()

    def on_step_end(self, *_, **__):
        self.__exit__()
        self.__enter__()


def run(options, method, seed, tokenizer, data, turns):
    transformers.set_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch_size,
            learning_rate=options.lr,
            num_train_epochs=options.epochs,
            max_steps=options.steps,
            warmup_steps=20,
            seed=seed,
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        common = {"model": model, "args": args, "train_dataset": data["train"], "processing_class": tokenizer}
        if method == "vcas":
            trainer = VcasTrainer(**common)
            trainer.add_callback(probe := Probe(trainer, data["train"], options.batch_size))
        else:
            trainer = transformers.Trainer(**common)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(turns)
        with turns:
            cpu = time.process_time()
            trainer.train()
            result = {"cpu_seconds": time.process_time() - cpu - (probe.seconds if method == "vcas" else 0)}
    result |= {split: accuracy(model, data[split], trainer.data_collator) for split in ("dev", "test")}
    details = {"logs": trainer.sample_scheme.logs(), "added variance": probe.shares} if method == "vcas" else {}
    print(json.dumps({"method": method, "seed": seed, **result, **details}), flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=-1, help="in place of the epochs; nothing is probed then")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=["vcas", "exact"], default=["vcas", "exact"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    data = {split: read(options.data / f"sst2.{split}.txt", tokenizer) for split in ("train", "dev", "test")}
    results = {method: [] for method in options.methods}
    for seed in options.seeds:
        fork = multiprocessing.get_context("fork")
        with fork.Manager() as manager, ProcessPoolExecutor(len(results), fork) as pool:
            ring = [manager.Semaphore(at == 0) for at in range(len(results))]
            jobs = [
                pool.submit(run, options, method, seed, tokenizer, data, Turns(own, following))
                for method, own, following in zip(results, ring, ring[1:] + ring[:1], strict=True)
            ]
            for runs, job in zip(results.values(), jobs, strict=True):
                runs.append(job.result())
    for method, runs in results.items():
        print(method, *(f"{key}={fmean(each[key] for each in runs):.3f}" for key in runs[0]))


if __name__ == "__main__":
    main()
