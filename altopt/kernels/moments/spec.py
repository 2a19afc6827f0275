"""Adam's moments as kernels take them, and the job of converting them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.kernels.codec import BLOCK_SIZE, block_count
from altopt.kernels.operands import address
from altopt.kernels.operation import Operation
from altopt.kernels.random import SEED_RECORD, Seed
from altopt.kernels.records import Record
from altopt.kernels.tensors import check_tensor

MOMENTS_RECORD = Record("Moments", "pointer m v m_absmax v_absmax")
CONVERT_RECORD = Record(
    "ConvertRecord", f"{MOMENTS_RECORD.member('moments')}; pointer m v; int size; {SEED_RECORD.member('seed')}"
)
decode_moments = Operation("moments", "decode_moments", CONVERT_RECORD)
encode_moments = Operation("moments", "encode_moments", CONVERT_RECORD)


class Moments(NamedTuple):
    """fp32 values, or uint8 codes with an absolute maximum for each row-major block."""

    m: Tensor
    v: Tensor
    m_absmax: Tensor | None = None
    v_absmax: Tensor | None = None

    def check(self, shape: torch.Size) -> None:
        if (self.m_absmax is None) != (self.v_absmax is None):
            raise ValueError("one moment is 8-bit and the other is not")
        dtype = torch.float32 if self.m_absmax is None else torch.uint8
        check_tensor("the first moment", self.m, shape, dtype)
        check_tensor("the second moment", self.v, shape, dtype)
        for absmax in self[2:]:
            if absmax is not None:
                check_tensor("a moment's absmax", absmax, (block_count(shape.numel()),), torch.float32)

    def part(self, elements: slice, lead: int = 0) -> "Moments":
        """A flat view of these elements. `lead` is how far into its block the first of all the elements lies."""
        blocks = slice((lead + elements.start) // BLOCK_SIZE, block_count(lead + elements.stop))
        absmax = (None if each is None else each[blocks] for each in self[2:])
        return Moments(self.m.view(-1)[elements], self.v.view(-1)[elements], *absmax)


class ConvertJob(NamedTuple):
    """Decoding fills `m` and `v` from 8-bit `moments`. Encoding is the reverse.

    It rounds stochastically, except what is still as it was decoded, which `resting.py` keeps from drifting.
    """

    moments: Moments
    m: Tensor
    v: Tensor
    seed: Seed

    def check(self) -> None:
        if self.moments.m_absmax is None:
            raise ValueError("only 8-bit moments are converted")
        self.moments.check(self.m.shape)
        Moments(self.m, self.v).check(self.m.shape)

    def part(self, elements: slice, lead: int = 0) -> "ConvertJob":
        m, v = self.m.view(-1)[elements], self.v.view(-1)[elements]
        return ConvertJob(self.moments.part(elements, lead), m, v, self.seed.skipping(elements.start))

    def row(self) -> tuple[Any, ...]:
        return *map(address, (*self.moments, self.m, self.v)), self.m.numel(), *self.seed
