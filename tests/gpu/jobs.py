"""A tiny Llama with each method, in a loop of the user's own."""

import torch
from torch.distributed.fsdp import FSDPModule

import altopt
from tests.hf.trainers import ROWS, llama
from tests.networks import movement, weights

_EPSILON = 1e-3  # With a tiny one, rounding would decide the first update of a small gradient.


class Job:
    """`set_up(model, backend)` returns the optimizer, and then anything else that has a state."""

    largest_norm = 0.5

    def __init__(self, set_up, model, backend="auto"):
        self.model, self._start = model, weights(model)
        self._device = "cuda" if isinstance(model, FSDPModule) else model.device  # Its shards may be on the CPU.
        self.parts = set_up(model, backend)
        self.optimizer = self.parts[0]

    def forward(self, step):
        ids = ROWS.roll(3 * step, 0)[:8].to(self._device)
        return self.model(ids, labels=ids).loss

    def finish(self, loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.largest_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, steps):
        """How far each weight has moved since the job began."""
        for step in steps:
            self.finish(self.forward(step))
        return [update.cpu() for update in movement(weights(self.model), self._start)]

    def state_dict(self):
        return [part.state_dict() for part in (self.model, *self.parts)]

    def load_state_dict(self, states):
        for part, state in zip((self.model, *self.parts), states, strict=True):
            part.load_state_dict(state)


def fused_adamw(model, _backend):
    return [torch.optim.AdamW(model.parameters(), 1e-2, eps=_EPSILON, fused=True)]


def adamw_8bit(model, backend):
    return [altopt.AdamW8bit(model.parameters(), 1e-2, eps=_EPSILON, min_8bit_size=128, backend=backend)]


def galore(model, backend, gap=3, **keys):
    groups = altopt.galore_param_groups(model, 8, gap, scale=1.0, **keys)
    return [altopt.GaLoreAdamW(groups, 1e-2, eps=_EPSILON, backend=backend)]


def low_rank(model, backend, gap=3):
    (optimizer,) = galore(model, backend, gap, embeddings="project")
    altopt.low_rank_backward(model, optimizer)
    return [optimizer]


def muon(model, backend):
    return [altopt.Muon(altopt.muon_param_groups(model), 1e-2, backend=backend)]


def scaled_lora(model, backend):
    return [altopt.ScaledAdamW(altopt.lora_param_groups(model), 1e-2, eps=_EPSILON, backend=backend)]


def vcas(model, backend, adaptive=False):
    scheme = altopt.vcas.apply(model, adaptive=adaptive, backend=backend, seed=0)
    if not adaptive:
        scheme.set_ratios(act=0.5, weight=0.5)
    return [*fused_adamw(model, backend), scheme]


def job_on(device, set_up, backend="auto"):
    return Job(set_up, llama("scaled" if set_up is scaled_lora else "").to(device), backend)
