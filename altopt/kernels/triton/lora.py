"""The preconditioned step of LoRA adapters: at most seven launches for all pairs of one kind."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from altopt.kernels.jobs.lora import Factor, PairJob, gram_splits, records_with_scratch
from altopt.kernels.triton.lora_inverse import gram_kernel, inverse_kernel
from altopt.kernels.triton.lora_update import plain_kernel, preconditioned_kernel, usage_kernel
from altopt.kernels.triton.numerics import TRITON_DTYPES
from altopt.kernels.triton.records import launch

_A, _B = range(2)
_COLUMNS = 64
_TILES_PER_PROGRAM = 4
_PLAIN_SPAN = 2048


def step_pairs(jobs: Sequence[PairJob], skipped: Tensor) -> None:
    records, _scratch = records_with_scratch(jobs, skipped)
    by_kind = defaultdict(list)
    for job, record in zip(jobs, records, strict=True):
        by_kind[job.shape, job.damping is None, job.simultaneous, _kind(job.a), _kind(job.b)].append((job, record))
    for work in by_kind.values():
        alike, their_records = zip(*work, strict=True)
        _Batch(alike, their_records, skipped.device).step()


def _kind(factor: Factor | None) -> tuple[Any, ...] | None:
    if factor is None:
        return None
    return factor.weight.dtype, None if factor.grad is None else factor.grad.dtype, factor.m is None, _rounds(factor)


def _rounds(factor: Factor) -> bool:
    return factor.rule.stochastic and factor.weight.dtype is torch.bfloat16


class _Batch:
    """Jobs that differ only in their lengths and numbers."""

    def __init__(self, jobs: Sequence[PairJob], records: Sequence[bytes], device: torch.device) -> None:
        self.jobs, self.records, self.device = jobs, records, device
        self.first = jobs[0]
        self.factors: dict[int, Any] = {side: each for side, each in enumerate((jobs[0].a, jobs[0].b)) if each}
        self.rank, self.experts, self.interleaved = jobs[0].shape
        self.block = 16 if self.rank <= 16 else 32
        self.tiles = -(-self.rank // self.block)
        self.splits = gram_splits(self.rank)

    def step(self) -> None:
        trained = [side for side, factor in self.factors.items() if factor.grad is not None]
        if self.experts > 1:
            a, b = (TRITON_DTYPES[self.factors[side].grad.dtype] if side in trained else None for side in (_A, _B))
            self._launch(usage_kernel, 1, A_GRAD=a, B_GRAD=b, SPAN=_PLAIN_SPAN)
        for sides in [trained] if self.first.simultaneous else [[side] for side in trained]:
            for side in sides if self.first.damping is not None else ():
                self._invert(side)
            for side in sides:
                self._update(side)

    def _invert(self, side: int) -> None:
        partner = 1 - side
        self._launch(
            gram_kernel,
            self.splits * self.tiles**2,
            PARTNER=partner,
            DTYPE=TRITON_DTYPES[self.factors[partner].weight.dtype],
            SPACED=self.interleaved and partner == _B,
            BLOCK=self.block,
            TILES=self.tiles,
            DEPTH=_COLUMNS,
        )
        width = max(16, triton.next_power_of_2(self.rank))
        self._launch(inverse_kernel, 1, SIDE=side, ROWS=min(width, 4096 // width), WIDTH=width, num_warps=8)

    def _update(self, side: int) -> None:
        factor = self.factors[side]
        constants = {
            "SIDE": side,
            "DTYPE": TRITON_DTYPES[factor.weight.dtype],
            "GRAD_DTYPE": TRITON_DTYPES[factor.grad.dtype],
            "ADAM": factor.m is not None,
            "STOCHASTIC": _rounds(factor),
            "SPACED": self.interleaved and side == _B,
        }
        sizes = [(job.b if side and job.b else job.a).weight.numel() // self.experts for job in self.jobs]
        if self.first.damping is None:
            programs = [-(-size // _PLAIN_SPAN) for size in sizes]
            self._launch(plain_kernel, programs, SPAN=_PLAIN_SPAN, num_warps=8, **constants)
            return
        span = self.rank * _COLUMNS * _TILES_PER_PROGRAM
        programs = [-(-size // span) * self.tiles for size in sizes]
        tiling = {"BLOCK": self.block, "TILES": self.tiles, "COLUMNS": _COLUMNS, "TURNS": _TILES_PER_PROGRAM}
        self._launch(preconditioned_kernel, programs, num_warps=self.block // 4, **tiling, **constants)

    def _launch(self, kernel: Any, per_expert: int | list[int], **constants: Any) -> None:
        counts = [per_expert] * len(self.jobs) if isinstance(per_expert, int) else per_expert
        programs = [count * self.experts for count in counts]
        launch(kernel, self.records, programs, self.device, SPLITS=self.splits, **constants)
