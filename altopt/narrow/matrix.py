"""Products with a narrow matrix. It is decoded a slab at a time, and no slab outlives its product."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from altopt.kernels.backends import Backend
from altopt.kernels.narrow.spec import Codes, decode

_CPU_SLAB_VALUES, _GPU_SLAB_VALUES = 1 << 20, 1 << 26
_FEWEST_ROWS = 1024
"""A product with fewer would spend too much of its time on the other operand."""


def slab_height(width: int, device: torch.device) -> int:
    """A CPU's slab should stay in its cache. A GPU's is large, since each costs launches."""
    return max(_FEWEST_ROWS, (_CPU_SLAB_VALUES if device.type == "cpu" else _GPU_SLAB_VALUES) // width)


class Matrix(NamedTuple):
    """`gain · codes + down · acrossᵀ`. Its results have the dtype of the other operand."""

    backend: Backend
    codes: Codes
    width: int
    gain: float
    update: tuple[Tensor, Tensor] | None
    """`down` and `across`, or None if the weight has not moved since its last merge."""

    def rows(self, rows: slice | Tensor) -> "Matrix":
        update = self.update and (self.update[0][rows], self.update[1])
        return Matrix(self.backend, self.codes.rows(rows), self.width, self.gain, update)

    def decoded(self, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        packed = self.codes.packed
        out = packed.new_empty(len(packed), self.width, dtype=dtype) if out is None else out
        decode(self.backend, self.codes, self.gain, out)
        return out.addmm_(self.update[0].to(dtype), self.update[1].to(dtype).t()) if self.update else out

    def times(self, input: Tensor, transposed: bool, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`input · W + bias`, or with `Wᵀ`. The update joins the decoded slabs only if that takes less arithmetic."""
        height, dtype = len(self.codes.packed), input.dtype
        out = input.new_empty(len(input), height if transposed else self.width) if out is None else out
        if self.update and len(input) * (height + self.width) < height * self.width:
            inner, outer = reversed(self.update) if transposed else self.update
            self._replace(update=None).times(input, transposed, bias, out)
            return out.addmm_(input.mm(inner.to(dtype)), outer.to(dtype).t())
        if height <= slab_height(self.width, input.device):
            matrix = self.decoded(dtype).t() if transposed else self.decoded(dtype)
            return torch.mm(input, matrix, out=out) if bias is None else torch.addmm(bias, input, matrix, out=out)
        if transposed:
            for rows, slab in self.slabs(input):
                torch.mm(input, slab.t(), out=out[:, rows])
        elif dtype is torch.float32:
            for rows, slab in self.slabs(input):
                out.addmm_(input[:, rows], slab, beta=1 if rows.start else 0)
        else:  # A sum in 16 bits would be rounded once for each slab.
            total = torch.zeros_like(out, dtype=torch.float32)
            for rows, slab in self.slabs(input):
                total += torch.mm(input[:, rows], slab, out=out)
            out.copy_(total)
        return out if bias is None else out.add_(bias)

    def slabs(self, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each overwrites the one before."""
        height = len(self.codes.packed)
        count = -(-height // slab_height(self.width, like.device))
        buffer = like.new_empty(-(-height // (64 * count)) * 64, self.width)  # Even slabs, at aligned addresses.
        for top in range(0, height, len(buffer)):
            rows = slice(top, min(top + len(buffer), height))
            yield rows, self.rows(rows).decoded(like.dtype, buffer[: rows.stop - top])
