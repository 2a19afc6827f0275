"""The rows, and one training run."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import peft
import torch
from transformers import BitsAndBytesConfig

import altopt
from altopt.cli.jobs import _resident_peak
from altopt.cli.training import state_tensors
from benchmarks.proof.tasks import IGNORED

LORA_RANK = 64


class Row(NamedTuple):
    title: str
    optimizer: Callable
    """It takes the model, the task, the rate and AdamW's best rate."""
    has_adapters: bool = False
    loading: Mapping = {}
    """Further keywords for `from_pretrained`."""
    saved: Callable | None = None
    """For a row that trains on rounded weights, it makes the float model from the trained one and the task."""
    rate_of: str | None = None
    """The row whose best rate it takes, with no tuning of its own."""


def _adamw(groups, rate):
    return torch.optim.AdamW(groups, rate, fused=True)


def _whole(model, task, rate, _):
    matrices, vectors = ([each for each in model.parameters() if (each.ndim > 1) is wanted] for wanted in (True, False))
    return _adamw([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], rate)


def _adapters(model):
    peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear"))
    return {"params": [param for param in model.parameters() if param.requires_grad]}


def _lora(model, task, rate, _):
    return _adamw([_adapters(model)], rate)


def _lora_and_tables(model, task, rate, adamw_rate):
    """The tables stay tied, and train whole at AdamW's best rate."""
    adapters = _adapters(model)
    tables = dict.fromkeys(each.weight for each in (model.get_input_embeddings(), model.get_output_embeddings()))
    return _adamw([adapters, {"params": [table.requires_grad_() for table in tables], "lr": adamw_rate}], rate)


def _prepared(method, **options):
    return lambda model, task, rate, _: altopt.prepare(model, rate, method=method, rank=task.rank, **options)


@torch.no_grad()
def _merged(model, task):
    """The adapters go into the original weights, which lose less than the 4-bit ones would."""
    original = task.model()
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            original.get_submodule(name).weight += layer.get_delta_weight("default")
    return original


def _narrow(bits):
    optimizer = _prepared("galore_muon", weight_bits=bits)
    return Row(f"projected Muon, {bits} bits", optimizer, saved=_restored, rate_of="adamw")


def _restored(model, task):
    return altopt.restore(model)


_NF4 = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)
ROWS = {
    "adamw": Row("AdamW", _whole),
    "lora": Row("LoRA", _lora, has_adapters=True),
    "lora-tables": Row("LoRA and embeddings", _lora_and_tables, has_adapters=True),
    "galore_adamw_8bit": Row("projected AdamW", _prepared("galore_adamw_8bit")),
    "galore_muon": Row("projected Muon", _prepared("galore_muon")),
    "qlora": Row("QLoRA", _lora, True, {"quantization_config": _NF4, "device_map": "cpu"}, _merged),
    "four-bits": _narrow(4),
    "eight-bits": _narrow(8),
}


def run(row, task, rate, adamw_rate, seed, split):
    """It must have a process of its own. Times are CPU time, which other work on the machine disturbs least."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    batches, imports = task.batches(seed), _resident_peak()
    model = task.model(**ROWS[row].loading).train()
    optimizer, steps = ROWS[row].optimizer(model, task, rate, adamw_rate), len(batches)
    warmup = steps // 10
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / (steps - warmup))
    )
    began = time.process_time()
    for ids, labels, *packed in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=task.bf16):
            loss = model(ids, labels=labels, position_ids=packed[0] if packed else None).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    figures = {"seconds": round(time.process_time() - began, 1), "peak_bytes": _resident_peak() - imports}
    figures["state_bytes"] = sum(tensor.nbytes for tensor in state_tensors(optimizer))
    if saved := ROWS[row].saved:
        figures["loss_as_trained"], model = score(model, task, split)[0], saved(model, task)
    figures["loss"], figures["exact"] = score(model, task, split)
    if split == "test" and "shakespeare" in task.held_out:
        figures["shakespeare"] = score(model, task, "shakespeare")[0]
    return figures


@torch.no_grad()
def score(model, task, split):
    """The mean loss of a labelled token, and the share of rows in which every labelled token is the most likely."""
    total = tokens = exact = rows = 0
    with torch.autocast("cpu", torch.bfloat16, enabled=task.bf16):
        for ids, labels in task.held_out[split]:
            logits, targets = model.eval()(ids).logits[:, :-1].float(), labels[:, 1:]
            total += torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").item()
            tokens, rows = tokens + (targets != IGNORED).sum().item(), rows + len(ids)
            exact += ((logits.argmax(-1) == targets) | (targets == IGNORED)).all(1).sum().item()
    return round(total / tokens, 5), round(exact / rows, 5)
