"""The optimizers of the quality benchmark, and one training run."""

import time
from itertools import product
from typing import NamedTuple

import apollo_torch
import galore_torch
import torch

import altopt
from benchmarks.quality_tasks import LENGTH

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}


class Contestant(NamedTuple):
    method: str
    divisor: int | None = None
    """The rank is the model's width over this."""
    bits: int = 32
    gap: int = 50
    """Steps between two refreshes."""


ADAMW = Contestant("AdamW")
PLAIN, RESIDUAL, UNLIMITED = "altopt", "altopt, residual", "altopt, residual, no limiter"
MUON = "Muon"
PEERS = ("galore-torch", "apollo-torch")
DIVISORS = (8, 4)
_AT_EACH_RANK = [*product(PEERS, [32]), *product([PLAIN, RESIDUAL], [32, 8])]
CONTESTANTS = [ADAMW, *(Contestant(method, divisor, bits) for divisor in DIVISORS for method, bits in _AT_EACH_RANK)]
MUON_CONTESTANTS = [ADAMW, *(Contestant(MUON, bits=bits) for bits in (32, 8, 4))]
CONTESTANTS += [Contestant(UNLIMITED, 8)]


def _optimizer(contestant, model, task, rate):
    named = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    in_blocks = {name for name, param in named if param.ndim == 2 and ".layers." in name}
    matrices = {"params": [param for name, param in named if name in in_blocks], "lr": rate}
    groups = [matrices, {"params": [param for name, param in named if name not in in_blocks], "lr": task.other_rate}]
    if contestant == ADAMW:
        return torch.optim.AdamW(groups, fused=True, **_ADAM)
    if contestant.method == MUON:
        groups[1] |= _ADAM | {"use_muon": False}
        return altopt.Muon(groups, weight_decay=0.0, adjust_lr_fn="match_rms_adamw", state_bits=contestant.bits)
    # The scale only multiplies the matrices' rate, which is swept.
    matrices.update(rank=task.width // contestant.divisor, update_proj_gap=contestant.gap, scale=1.0, proj_type="std")
    if contestant.method == "galore-torch":
        return galore_torch.GaLoreAdamW(groups, no_deprecation_warning=True, **_ADAM)
    if contestant.method == "apollo-torch":
        matrices.update(proj="random", scale_type="channel")
        return apollo_torch.APOLLOAdamW(groups, **_ADAM)
    matrices.update(residual=contestant.method != PLAIN, residual_limiter=contestant.method != UNLIMITED)
    for group in groups:
        group["state_bits"] = contestant.bits
    # At the default threshold, some of the small Llama's moments would stay in fp32.
    return altopt.GaLoreAdamW8bit(groups, min_8bit_size=1024, **_ADAM)


def _loss(model, ids):
    logits = model(ids[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())


def _state_bytes(optimizer):
    values = (value for state in optimizer.state.values() for value in state.values())
    values = (getattr(value, "ortho_matrix", value) for value in values)
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))


def run(contestant, task, rate, seed):
    """Times are the process's CPU time, which other work on the machine disturbs least."""
    torch.manual_seed(seed)
    model = task.model().train()
    starts = torch.randint(len(task.train) - LENGTH, (task.steps, task.batch_size, 1))
    optimizer = _optimizer(contestant, model, task, rate)
    warmup = task.steps // 10
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (task.steps - step) / (task.steps - warmup))
    )
    began, optimizer_seconds = time.process_time(), 0.0
    for start in starts:
        _loss(model, task.train[start + torch.arange(LENGTH + 1)]).backward()
        optimizer_seconds -= time.process_time()
        optimizer.step()
        optimizer_seconds += time.process_time()
        optimizer.zero_grad()
        schedule.step()
    seconds = time.process_time() - began
    with torch.no_grad():
        batches = task.held_out.split(8)
        loss = sum(_loss(model.eval(), ids).item() * len(ids) for ids in batches) / len(task.held_out)
    return {
        "loss": loss,
        "seconds": seconds,
        "optimizer_seconds": optimizer_seconds,
        "state_bytes": _state_bytes(optimizer),
        "backend": getattr(optimizer, "backend", None),
    }
