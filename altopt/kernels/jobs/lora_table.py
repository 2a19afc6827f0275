"""LoRA jobs as one array of records, which later steps can use again.

Building and checking a job in Python takes longer than stepping a small adapter. A table is renewed a column at a time.
"""

import enum
import struct
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from altopt.kernels.jobs.lora import FactorRule, PairJob

FactorWord = enum.IntEnum(
    "FactorWord",
    "WEIGHT GRAD M V STEPS LENGTH WEIGHT_DTYPE GRAD_DTYPE POSITION STEP OFFSET "
    "BETA1 BETA2 EPS LR KEEP CORRECT_BIAS STOCHASTIC",
    start=0,
)
PairWord = enum.IntEnum(
    "PairWord", "SKIPPED SCRATCH RANK EXPERTS INTERLEAVED SIMULTANEOUS PRECONDITIONED DAMPING", start=36
)
FACTOR_WORDS = len(FactorWord)
_PAIR_WORDS = 2 * FACTOR_WORDS + len(PairWord)
_RULE = struct.Struct("=5d2q")

# A tensor at the same address is on the same device. A gradient is new at each step, so it is asked more.
_OF_KEPT_TENSORS = (type, Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous, attrgetter("dtype"))
_OF_GRADIENTS = (
    type,
    attrgetter("layout"),
    Tensor.numel,
    Tensor.is_contiguous,
    Tensor.is_neg,
    attrgetter("dtype"),
    Tensor.get_device,
)


def gram_splits(rank: Any) -> Any:
    """A GPU sums a Gram matrix in this many parts, and adds those in order, so that replicas stay bit-identical."""
    return np.maximum(1, 8 // -(-rank // 16))


class PairTable:
    """The records of checked jobs. It holds none of their tensors."""

    def __init__(self, jobs: Sequence[PairJob]) -> None:
        self.device = jobs[0].a.weight.device
        self.words = np.frombuffer(bytearray().join(job.record() for job in jobs), np.int64).reshape(-1, _PAIR_WORDS)

    def records(self, skipped: Tensor, scratch: Tensor | None = None) -> list[bytes]:
        """`skipped` has an int32 for each factor; `scratch` is from `new_scratch`, for a GPU."""
        self.words[:, PairWord.SKIPPED] = skipped.data_ptr() + 8 * np.arange(len(self.words))
        if scratch is not None:
            sizes = self._scratch_sizes()
            self.words[:, PairWord.SCRATCH] = scratch.data_ptr() + 8 * (sizes.cumsum() - sizes)
        return self.words.view(f"V{8 * _PAIR_WORDS}").ravel().tolist()

    def new_scratch(self) -> Tensor:
        return torch.empty(int(self._scratch_sizes().sum()), dtype=torch.float64, device=self.device)

    def _scratch_sizes(self) -> np.ndarray:
        """Each expert has a double that says whether it was used, two inverses, and the parts of a Gram matrix."""
        rank, experts, preconditioned = self.words[:, [PairWord.RANK, PairWord.EXPERTS, PairWord.PRECONDITIONED]].T
        return experts * (1 + preconditioned * (2 + gram_splits(rank)) * rank**2)


class RenewableTable(PairTable):
    """A table that takes new gradients, step numbers and rules for the factors that have a gradient, in job order."""

    def __init__(self, jobs: Sequence[PairJob], kept: Sequence[Tensor]) -> None:
        """`kept` is every tensor of the jobs but the gradients, in the order in which `renew` will get them."""
        super().__init__(jobs)
        trained = [
            (index * _PAIR_WORDS + side * FACTOR_WORDS, factor.grad)
            for index, job in enumerate(jobs)
            for side, factor in enumerate((job.a, job.b))
            if factor and factor.grad is not None
        ]
        self._starts = np.array([start for start, _ in trained])
        self._facts = [(ask, False, list(map(ask, kept))) for ask in _OF_KEPT_TENSORS]
        self._facts += [(ask, True, [ask(grad) for _, grad in trained]) for ask in _OF_GRADIENTS]

    def renew(
        self,
        kept: Sequence[Any],
        grads: Sequence[Any],
        steps: Sequence[int],
        rules: Sequence[FactorRule],
        rule_of_factor: np.ndarray,
    ) -> bool:
        """False if a tensor is not as it was when the jobs were checked. A packed factor's entry in `steps` is 0."""
        if any(list(map(ask, grads if of_grads else kept)) != answers for ask, of_grads, answers in self._facts):
            return False
        addresses = list(map(Tensor.data_ptr, grads))
        if 0 in addresses:
            return False
        words = self.words.reshape(-1)
        words[self._starts + FactorWord.GRAD] = addresses
        words[self._starts + FactorWord.STEP] = steps
        packed = np.frombuffer(b"".join(_RULE.pack(*rule) for rule in rules), np.int64).reshape(len(rules), -1)
        words[self._starts[:, None] + np.arange(FactorWord.BETA1, FACTOR_WORDS)] = packed[rule_of_factor]
        return True
