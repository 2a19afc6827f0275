"""The preconditioned step of LoRA adapters: at most seven launches for all pairs of one kind."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from altopt.kernels.lora.spec import PAIR_RECORD, Factor, PairJob, PairShape, gram_splits, pair_rows
from altopt.kernels.lora.triton_inverse import gram_kernel, inverse_kernel
from altopt.kernels.lora.triton_update import plain_kernel, preconditioned_kernel, usage_kernel
from altopt.kernels.plan import Plan
from altopt.kernels.triton.records import launch

_A, _B = range(2)
_TILE = 1024
_TILES_PER_PROGRAM = 4
_SPAN = 2048


class _FactorKind(NamedTuple):
    dtype: torch.dtype
    grad_dtype: torch.dtype | None = None
    adam: bool = False
    stochastic: bool = False


class _Kind(NamedTuple):
    factors: tuple[_FactorKind, _FactorKind]
    shape: PairShape
    preconditioned: bool
    simultaneous: bool


def step_pairs(plan: Plan, jobs: Sequence[PairJob], skipped: Tensor) -> None:
    by_kind = defaultdict(list)
    for job, row in zip(jobs, pair_rows(plan, jobs, skipped, on_gpu=True), strict=True):
        kind = _Kind((_factor_kind(job.a), _factor_kind(job.b)), job.shape, job.damping is not None, job.simultaneous)
        by_kind[kind].append((job, row))
    for kind, work in by_kind.items():
        _Batch(plan, kind, work).step()


def _factor_kind(factor: Factor) -> _FactorKind:
    if factor.grad is None:
        return _FactorKind(factor.weight.dtype)
    return _FactorKind(factor.weight.dtype, factor.grad.dtype, factor.m is not None, bool(factor.move.stochastic))


class _Batch:
    """Jobs that differ only in their lengths and numbers."""

    def __init__(self, plan: Plan, kind: _Kind, work: Sequence[tuple[PairJob, Any]]) -> None:
        self.plan, self.kind, self.factors = plan, kind, kind.factors
        self.jobs, self.rows = zip(*work, strict=True)
        self.rank, self.experts, _ = kind.shape
        self.block = 16 if self.rank <= 16 else 32
        self.tiles = -(-self.rank // self.block)
        self.splits = gram_splits(self.rank)

    def step(self) -> None:
        trained = [side for side in (_A, _B) if self.factors[side].grad_dtype]
        if self.experts > 1:
            a, b = (factor.grad_dtype for factor in self.factors)
            self._launch(usage_kernel, 1, A_GRAD=a, B_GRAD=b, SPAN=_SPAN)
        for sides in [trained] if self.kind.simultaneous else [[side] for side in trained]:
            for side in sides if self.kind.preconditioned else ():
                self._gram(side)
                self._inverse(side)
            for side in sides:
                self._update(side)

    def _gram(self, side: int) -> None:
        partner = 1 - side
        self._launch(
            gram_kernel,
            self.splits * self.tiles**2,
            PARTNER=partner,
            DTYPE=self.factors[partner].dtype,
            SPACED=self._is_spaced(partner),
            BLOCK=self.block,
            TILES=self.tiles,
            DEPTH=32,
            num_warps=self.block // 8,  # More would only repeat each other's products.
            maxnreg=168,
        )

    def _inverse(self, side: int) -> None:
        width = max(16, triton.next_power_of_2(self.rank))
        self._launch(inverse_kernel, 1, SIDE=side, ROWS=min(width, 4096 // width), WIDTH=width, maxnreg=255)

    def _update(self, side: int) -> None:
        factor = self.factors[side]
        constants = {
            "SIDE": side,
            "DTYPE": factor.dtype,
            "GRAD_DTYPE": factor.grad_dtype,
            "ADAM": factor.adam,
            "STOCHASTIC": factor.stochastic,
            "SPACED": self._is_spaced(side),
        }
        lengths = [job[side].weight.numel() // (self.rank * self.experts) for job in self.jobs]
        if not self.kind.preconditioned:
            programs = [-(-length * self.rank // _SPAN) for length in lengths]
            self._launch(plain_kernel, programs, SPAN=_SPAN, **constants)
            return
        columns = _TILE // self.block
        programs = [-(-length // (columns * _TILES_PER_PROGRAM)) * self.tiles for length in lengths]
        tiling = {"BLOCK": self.block, "TILES": self.tiles, "COLUMNS": columns, "TURNS": _TILES_PER_PROGRAM}
        registers = 255 if constants["SPACED"] else 128
        self._launch(preconditioned_kernel, programs, maxnreg=registers, **tiling, **constants)

    def _is_spaced(self, side: int) -> bool:
        return side == _B and bool(self.kind.shape.interleaved)

    def _launch(self, kernel: Any, per_expert: int | list[int], **constants: Any) -> None:
        counts = [per_expert] * len(self.jobs) if isinstance(per_expert, int) else per_expert
        # With no stated limit, ptxas spills registers to fit more blocks.
        options = {"num_warps": 8, "maxnreg": 128, "SPLITS": self.splits} | constants
        launch(self.plan, kernel, PAIR_RECORD, self.rows, [count * self.experts for count in counts], options)
