"""The job of one LoRA adapter, or of several experts packed in one pair of tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels.adam.spec import COEFFICIENTS_RECORD, Coefficients
from altopt.kernels.operands import address
from altopt.kernels.operation import Operation
from altopt.kernels.plan import Plan
from altopt.kernels.random import SEED_RECORD, Seed
from altopt.kernels.records import Record
from altopt.kernels.tensors import DTYPE_CODES, check_tensor
from altopt.kernels.update import MOVE_RECORD, Move

step_pairs = Operation("lora", "step_pairs", flags_per_job=2, oracle_takes_slabs=False)
"""The preconditioning is in fp64: just after `B` leaves zero its damped Gram matrix has a condition number of 1e5 to
1e7, at which fp32 leaves few correct digits or none. The CPU kernel takes fp32 where that number is small."""

MAX_RANK = 256
SMALLEST_PIVOT = 1e-12
"""A factorisation has failed where a pivot is no more than this share of its diagonal entry."""
RESCUE_DAMPING = 1e-6
"""After such a failure, this share of the Gram matrix's largest entry (of 1, if that is zero) joins the damping."""

FACTOR_RECORD = Record(
    "FactorRecord",
    "pointer weight grad m v steps corrections; int length weight_dtype grad_dtype; "
    f"{SEED_RECORD.member('seed')}; {COEFFICIENTS_RECORD.member('adam')}; {MOVE_RECORD.member('move')}",
)
PAIR_RECORD = Record(
    "PairRecord",
    f"{FACTOR_RECORD.member('factors[0]')}; {FACTOR_RECORD.member('factors[1]')}; pointer skipped scratch; "
    "int rank experts interleaved simultaneous preconditioned; double damping",
)


def gram_splits(rank: int) -> int:
    """A GPU sums a Gram matrix in this many parts, and adds those in order, so that replicas stay bit-identical."""
    return max(1, 8 // -(-rank // 16))


class Factor(NamedTuple):
    """One side of a pair. Its tensors are contiguous and of one shape."""

    weight: Tensor
    grad: Tensor | None = None
    """It is None for a frozen factor, which is only read."""
    m: Tensor | None = None
    """Without the two fp32 moments, the step is SGD's."""
    v: Tensor | None = None
    steps: Tensor | None = None
    """The int64 steps that each packed expert has taken. They replace the seed's step, and the kernel adds 1."""
    corrections: Tensor | None = None
    """The fp32 bias correction of each packed expert's next step, which replaces that of the coefficients."""
    seed: Seed = Seed(0, 0)
    coefficients: Coefficients = Coefficients(0.0, 0.0, 0.0, 1.0)
    move: Move = Move(0.0, 1.0, False)

    def check(self, pair: "PairShape") -> None:
        weight, grad, m, v, steps, corrections = self[:6]
        shape, size = weight.shape, weight.numel()
        check_tensor("a factor", weight, shape)
        if size >= pair.experts << 31:
            raise ValueError(f"a factor of shape {tuple(shape)} has 2^31 elements or more")
        if size % (pair.experts * pair.rank):
            raise ValueError(f"a factor of shape {tuple(shape)} does not hold {pair.experts} of rank {pair.rank}")
        if grad is None:
            return
        check_tensor("a factor's gradient", grad, shape)
        if m is not None and v is not None:
            check_tensor("a factor's first moment", m, shape, torch.float32)
            check_tensor("a factor's second moment", v, shape, torch.float32)
        elif m is not v:
            raise ValueError("a factor has one moment and not the other")
        if (steps is None) != (pair.experts == 1):
            raise TypeError("packed experts, and only they, count their steps in a tensor")
        for name, tensor, dtype in (("steps", steps, torch.int64), ("corrections", corrections, torch.float32)):
            if tensor is not None:
                check_tensor(f"the experts' {name}", tensor, (pair.experts,), dtype)

    def row(self, pair: "PairShape") -> tuple[Any, ...]:
        length = self.weight.numel() // (pair.rank * pair.experts)
        dtypes = DTYPE_CODES[self.weight.dtype], 0 if self.grad is None else DTYPE_CODES[self.grad.dtype]
        return *map(address, self[:6]), length, *dtypes, *self.seed, *self.coefficients, *self.move


class PairShape(NamedTuple):
    """In memory `A` is (experts, rank, in) and `B` is (experts, out, rank), or (out, rank, experts) if interleaved."""

    rank: int
    experts: int = 1
    interleaved: bool = False


class PairJob(NamedTuple):
    """Step each factor that has a gradient. Of packed experts, one whose gradients are all zero is left as it is."""

    a: Factor
    b: Factor
    shape: PairShape
    damping: float | None
    """None leaves the gradients as they are."""
    simultaneous: bool
    """Whether `B` is preconditioned by `A` as it was before its step, and not after."""

    def check(self) -> None:
        a, b, shape = self[:3]
        if not 1 <= shape.rank <= MAX_RANK or shape.experts < 1:
            raise ValueError(f"a pair needs a rank from 1 to {MAX_RANK} and at least one expert, not {shape}")
        a.check(shape)
        b.check(shape)

    def scratch_size(self) -> int:
        """The doubles that a GPU needs: for each expert a flag of its use, two inverses, and a Gram matrix's parts."""
        rank, experts, _ = self.shape
        return experts * (1 + (self.damping is not None) * (2 + gram_splits(rank)) * rank**2)


def pair_rows(plan: Plan, jobs: Sequence[PairJob], skipped: Tensor, *, on_gpu: bool) -> list[tuple[Any, ...]]:
    rows = []
    for index, job in enumerate(jobs):
        a, b, shape, damping, simultaneous = job
        scratch = plan.scratch((job.scratch_size(),), torch.float64) if on_gpu else None
        pointers = address(skipped) + 8 * index, address(scratch)
        rows.append((*a.row(shape), *b.row(shape), *pointers, *shape, simultaneous, damping is not None, damping or 0))
    return rows
