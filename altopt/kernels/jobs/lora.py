"""The job of one LoRA adapter, or of several experts packed in one pair of tensors."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.jobs.records import ORIGIN, RecordFormat
from altopt.kernels.jobs.rules import NO_PARAMETER
from altopt.kernels.jobs.tensors import DTYPE_CODES, check_tensor

MAX_RANK = 256
SMALLEST_PIVOT = 1e-12
"""A factorisation has failed where a pivot is no more than this share of its diagonal entry."""
RESCUE_DAMPING = 1e-6
"""Then this share of the Gram matrix's largest entry (of 1, if that is zero) joins the damping, which is enough."""

# The structs are in csrc/common/lora.h.
FACTOR_RECORD = RecordFormat(
    f"*weight *grad *m *v *steps length weight_dtype grad_dtype {ORIGIN} "
    "beta1. beta2. eps. lr. keep. correct_bias stochastic"
)
_REST = RecordFormat("*skipped *scratch rank experts interleaved simultaneous preconditioned damping.")
PAIR_RECORD = FACTOR_RECORD + FACTOR_RECORD + _REST
_NO_FACTOR = FACTOR_RECORD.pack(*[0] * 8, NO_PARAMETER, *[0] * 9)


def gram_splits(rank: int) -> int:
    """A GPU sums a Gram matrix in this many parts, and adds those in order, so that replicas stay bit-identical."""
    return max(1, 8 // -(-rank // 16))


class FactorRule(NamedTuple):
    """An `AdamRule` and a `WeightRule`, less the bias correction: only the device knows a packed expert's step."""

    beta1: float
    beta2: float
    eps: float
    lr: float
    keep: float
    correct_bias: bool
    stochastic: bool


class Factor(NamedTuple):
    """One side of a pair. Its tensors are contiguous and of one shape."""

    weight: Tensor
    grad: Tensor | None
    """None for a frozen factor, which is only read."""
    m: Tensor | None
    """Without the two fp32 moments, the step is SGD's."""
    v: Tensor | None
    step: int | Tensor
    """The number of this step. For packed experts, the int64 steps each has taken, which the operation advances."""
    position: int
    offset: int
    """These two are as in `Origin`."""
    rule: FactorRule

    def check(self, device: torch.device, pair: "PairShape") -> None:
        weight, grad, m, v, step = self[:5]
        shape = weight.shape
        check_tensor("a factor", weight, device, shape)
        size = weight.numel()
        if size >= pair.experts << 31 and pair.rank > 1:
            raise ValueError(f"a factor of shape {tuple(shape)} has 2^31 elements or more")
        if size % (pair.experts * pair.rank):
            raise ValueError(f"a factor of shape {tuple(shape)} does not hold {pair.experts} of rank {pair.rank}")
        if grad is None:
            return
        check_tensor("a factor's gradient", grad, device, shape)
        if m is not None and v is not None:
            check_tensor("a factor's first moment", m, device, shape, torch.float32)
            check_tensor("a factor's second moment", v, device, shape, torch.float32)
        elif m is not v:
            raise ValueError("a factor has one moment and not the other")
        if pair.experts > 1 or not isinstance(step, int):
            if not isinstance(step, Tensor) or pair.experts == 1:
                raise TypeError("packed experts, and only they, count their steps in a tensor")
            check_tensor("the experts' steps", step, device, (pair.experts,), torch.int64)

    def record(self, rows: int) -> bytes:
        weight, grad, m, v, step, position, offset, rule = self
        length, dtype = weight.numel() // rows, DTYPE_CODES[weight.dtype]
        if grad is None:
            return FACTOR_RECORD.pack(weight.data_ptr(), 0, 0, 0, 0, length, dtype, 0, NO_PARAMETER, 0, 0, *rule)
        steps, step = (0, step) if isinstance(step, int) else (step.data_ptr(), 0)
        return FACTOR_RECORD.pack(
            weight.data_ptr(),
            grad.data_ptr(),
            0 if m is None else m.data_ptr(),
            0 if v is None else v.data_ptr(),
            steps,
            length,
            dtype,
            DTYPE_CODES[grad.dtype],
            position,
            step,
            offset,
            *rule,
        )


class PairShape(NamedTuple):
    """In memory `A` is (experts, rank, in) and `B` is (experts, out, rank), or (out, rank, experts) if interleaved."""

    rank: int
    experts: int = 1
    interleaved: bool = False


class PairJob(NamedTuple):
    """Step each factor that has a gradient. Of packed experts, one whose gradients are all zero is left as it is."""

    a: Factor
    b: Factor | None
    """None makes `a` a tensor on its own, of any shape, at rank 1."""
    shape: PairShape
    damping: float | None
    """None leaves the gradients as they are."""
    simultaneous: bool
    """`B` is preconditioned by `A` as it was before its step, not after."""

    def check(self, device: torch.device) -> None:
        a, b, shape = self[:3]
        if not 1 <= shape.rank <= MAX_RANK or shape.experts < 1:
            raise ValueError(f"a pair needs a rank from 1 to {MAX_RANK} and at least one expert, not {shape}")
        a.check(device, shape)
        if b is not None:
            b.check(device, shape)
        elif self.damping is not None:
            raise ValueError("a tensor on its own cannot be preconditioned")

    def record(self, skipped: int, scratch: int = 0) -> bytes:
        """Takes the addresses of an int32 for each factor, and on a GPU of `scratch_size()` doubles."""
        a, b, shape, damping, simultaneous = self
        rows = shape.rank * shape.experts
        rest = _REST.pack(skipped, scratch, *shape, simultaneous, damping is not None, damping or 0.0)
        return a.record(rows) + (_NO_FACTOR if b is None else b.record(rows)) + rest

    def scratch_size(self) -> int:
        """Each expert has a double that says whether it was used, two inverses, and the parts of a Gram matrix."""
        rank, experts, _ = self.shape
        return experts * (1 + (self.damping is not None) * (2 + gram_splits(rank)) * rank**2)


def gpu_records(jobs: Sequence[PairJob], skipped: Tensor) -> tuple[list[bytes], Tensor]:
    """The records, and their working memory, to hold until the kernels are launched."""
    *starts, total = itertools.accumulate((job.scratch_size() for job in jobs), initial=0)
    scratch = skipped.new_empty(total, dtype=torch.float64)
    flags, memory = skipped.data_ptr(), scratch.data_ptr()
    return [job.record(flags + 8 * index, memory + 8 * starts[index]) for index, job in enumerate(jobs)], scratch
