"""The preconditioned step of LoRA adapters: at most seven launches for all pairs of one kind."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from altopt.kernels.jobs.lora import PairJob
from altopt.kernels.jobs.lora_table import FACTOR_WORDS, FactorWord, PairTable, PairWord, gram_splits
from altopt.kernels.jobs.tables import DTYPE_CODES
from altopt.kernels.triton.lora_inverse import gram_kernel, inverse_kernel
from altopt.kernels.triton.lora_update import plain_kernel, preconditioned_kernel, usage_kernel
from altopt.kernels.triton.numerics import TRITON_DTYPES
from altopt.kernels.triton.records import launch

_A, _B = range(2)
_DTYPES = {code: TRITON_DTYPES[dtype] for dtype, code in DTYPE_CODES.items()}
_TILE = 1024
_TILES_PER_PROGRAM = 4
_SPAN = 2048
# Jobs are of one kind if they agree in these words, and in which of those addresses are null.
_VALUES = [
    *range(PairWord.RANK, PairWord.DAMPING),
    *(
        side * FACTOR_WORDS + word
        for side in (_A, _B)
        for word in (FactorWord.WEIGHT_DTYPE, FactorWord.GRAD_DTYPE, FactorWord.STOCHASTIC)
    ),
]
_ADDRESSES = [side * FACTOR_WORDS + word for side in (_A, _B) for word in (FactorWord.GRAD, FactorWord.M)]


def step_pairs(jobs: Sequence[PairJob], skipped: Tensor) -> None:
    step_table(PairTable(jobs), skipped)


def step_table(table: PairTable, skipped: Tensor) -> None:
    scratch = table.new_scratch()
    records = table.records(skipped, scratch)
    by_kind = defaultdict(list)
    for index, kind in enumerate(np.hstack([table.words[:, _VALUES], table.words[:, _ADDRESSES] != 0]).tolist()):
        by_kind[tuple(kind)].append(index)
    for indices in by_kind.values():
        _Batch(table.words[indices], [records[index] for index in indices], table.device).step()


class _Batch:
    """Jobs that differ only in their lengths and numbers."""

    def __init__(self, words: np.ndarray, records: Sequence[bytes], device: torch.device) -> None:
        self.words, self.records, self.device = words, records, device
        self.pair = words[0].tolist()
        self.factors = self.pair[:FACTOR_WORDS], self.pair[FACTOR_WORDS:]
        self.rank, self.experts = self.pair[PairWord.RANK], self.pair[PairWord.EXPERTS]
        self.block = 16 if self.rank <= 16 else 32
        self.tiles = -(-self.rank // self.block)
        self.splits = int(gram_splits(self.rank))

    def step(self) -> None:
        trained = [side for side in (_A, _B) if self.factors[side][FactorWord.GRAD]]
        if self.experts > 1:
            a, b = (self._dtype(side, FactorWord.GRAD_DTYPE) if side in trained else None for side in (_A, _B))
            self._launch(usage_kernel, 1, A_GRAD=a, B_GRAD=b, SPAN=_SPAN)
        for sides in [trained] if self.pair[PairWord.SIMULTANEOUS] else [[side] for side in trained]:
            for side in sides if self.pair[PairWord.PRECONDITIONED] else ():
                self._invert(side)
            for side in sides:
                self._update(side)

    def _invert(self, side: int) -> None:
        partner = 1 - side
        self._launch(
            gram_kernel,
            self.splits * self.tiles**2,
            PARTNER=partner,
            DTYPE=self._dtype(partner, FactorWord.WEIGHT_DTYPE),
            SPACED=self._is_spaced(partner),
            BLOCK=self.block,
            TILES=self.tiles,
            DEPTH=32,
            num_warps=self.block // 8,  # More would only repeat each other's products.
            maxnreg=168,
        )
        width = max(16, triton.next_power_of_2(self.rank))
        self._launch(inverse_kernel, 1, SIDE=side, ROWS=min(width, 4096 // width), WIDTH=width, maxnreg=255)

    def _update(self, side: int) -> None:
        factor = self.factors[side]
        constants = {
            "SIDE": side,
            "DTYPE": self._dtype(side, FactorWord.WEIGHT_DTYPE),
            "GRAD_DTYPE": self._dtype(side, FactorWord.GRAD_DTYPE),
            "ADAM": bool(factor[FactorWord.M]),
            "STOCHASTIC": bool(factor[FactorWord.STOCHASTIC]),
            "SPACED": self._is_spaced(side),
        }
        lengths = self.words[:, side * FACTOR_WORDS + FactorWord.LENGTH]
        if not self.pair[PairWord.PRECONDITIONED]:
            self._launch(plain_kernel, -(-lengths * self.rank // _SPAN), SPAN=_SPAN, **constants)
            return
        columns = _TILE // self.block
        programs = -(-lengths // (columns * _TILES_PER_PROGRAM)) * self.tiles
        tiling = {"BLOCK": self.block, "TILES": self.tiles, "COLUMNS": columns, "TURNS": _TILES_PER_PROGRAM}
        self._launch(
            preconditioned_kernel, programs, maxnreg=255 if constants["SPACED"] else 128, **tiling, **constants
        )

    def _dtype(self, side: int, word: int) -> Any:
        return _DTYPES[self.factors[side][word]]

    def _is_spaced(self, side: int) -> bool:
        return side == _B and bool(self.pair[PairWord.INTERLEAVED])

    def _launch(self, kernel: Any, per_expert: int | np.ndarray, **constants: Any) -> None:
        programs = np.broadcast_to(per_expert * self.experts, len(self.records)).tolist()
        # With no stated limit, ptxas spills registers to fit more blocks.
        options = {"num_warps": 8, "maxnreg": 128, "SPLITS": self.splits}
        launch(kernel, self.records, programs, self.device, **(options | constants))
