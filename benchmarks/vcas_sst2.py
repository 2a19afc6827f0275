"""Fine-tune a small pretrained encoder on SST-2 with `VcasTrainer`, beside exact training, on one thread.

    python benchmarks/vcas_sst2.py DATA_FOLDER

The folder holds sst2.train.txt, sst2.dev.txt and sst2.test.txt: on each line a label, a space and a sentence.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
import transformers

from altopt.vcas import VcasSampleArguments, VcasSampleScheme, VcasTrainer


def read(path, tokenizer):
    lines = [line.split(" ", 1) for line in path.read_text(encoding="utf-8").splitlines()]
    return [{**tokenizer(text, truncation=True, max_length=64), "label": int(label)} for label, text in lines]


def accuracy(model, examples, collator):
    ordered, right = sorted(examples, key=lambda example: len(example["input_ids"])), 0
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(ordered, 64, collate_fn=collator):
            right += int((model.eval()(**batch).logits.argmax(-1) == batch["labels"]).sum())
    return 100 * right / len(ordered)


def run(options, vcas_args, method, seed, tokenizer, data):
    transformers.set_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch_size,
            learning_rate=options.lr,
            num_train_epochs=options.epochs,
            warmup_steps=20,
            train_sampling_strategy="group_by_length",
            seed=seed,
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        common = {"model": model, "args": args, "train_dataset": data["train"], "processing_class": tokenizer}
        if method == "vcas":
            trainer = VcasTrainer(sample_scheme=VcasSampleScheme(vcas_args), **common)
        else:
            trainer = transformers.Trainer(**common)
        trainer.remove_callback(transformers.PrinterCallback)
        wall, cpu = time.perf_counter(), time.process_time()
        trainer.train()
        result = {"wall_seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    result |= {split: accuracy(model, data[split], trainer.data_collator) for split in ("dev", "test")}
    probes = [logs for logs in trainer.state.log_history if "flops_ratio" in logs]
    result["flops_ratio"] = probes[-1]["flops_ratio"] if probes else 1.0
    print(json.dumps({"method": method, "seed": seed, **result, "probes": probes}), flush=True)
    return result


def main():
    parser = transformers.HfArgumentParser(
        VcasSampleArguments, description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=["vcas", "exact"], default=["vcas", "exact"])
    vcas_args, options = parser.parse_args_into_dataclasses()
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    data = {split: read(options.data / f"sst2.{split}.txt", tokenizer) for split in ("train", "dev", "test")}
    results = {method: [] for method in options.methods}
    for seed in options.seeds:
        for method in options.methods:
            results[method].append(run(options, vcas_args, method, seed, tokenizer, data))
    for method, runs in results.items():
        print(method, *(f"{key}={fmean(each[key] for each in runs):.3f}" for key in runs[0]))


if __name__ == "__main__":
    main()
