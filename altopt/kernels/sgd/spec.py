"""The job of one tensor."""

from typing import Any, NamedTuple

from torch import Tensor

from altopt.kernels.operands import address
from altopt.kernels.operation import Operation
from altopt.kernels.random import SEED_RECORD, Seed
from altopt.kernels.records import Record
from altopt.kernels.tensors import DTYPE_CODES, check_tensor
from altopt.kernels.update import MOVE_RECORD, Move

SGD_RECORD = Record(
    "SgdRecord",
    "pointer direction weight skipped; int size direction_dtype weight_dtype; "
    f"{SEED_RECORD.member('seed')}; {MOVE_RECORD.member('move')}",
)
sgd_update = Operation("sgd", "sgd_update", SGD_RECORD, flags_per_job=1)


class SgdJob(NamedTuple):
    """Move `weight`. An entry of `direction` whose square is not finite counts as zero. Both are contiguous."""

    direction: Tensor
    weight: Tensor
    seed: Seed
    move: Move

    def check(self) -> None:
        check_tensor("the weight", self.weight, self.weight.shape)
        check_tensor("the direction", self.direction, self.weight.shape)

    def row(self, skipped: int) -> tuple[Any, ...]:
        dtypes = DTYPE_CODES[self.direction.dtype], DTYPE_CODES[self.weight.dtype]
        return *map(address, self[:2]), skipped, self.weight.numel(), *dtypes, *self.seed, *self.move
