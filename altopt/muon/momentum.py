"""Muon's one moment: its formats, and the kernel's jobs for any run of its values."""

from collections.abc import Mapping

from torch import Tensor

from altopt.kernels.codec import block_count
from altopt.kernels.momentum.spec import BLOCK_SIZES, MomentumJob
from altopt.kernels.plan import Plan
from altopt.kernels.random import Seed
from altopt.optim.formats.base import Float32
from altopt.optim.formats.coded import EightBit, FourBit
from altopt.optim.formats.stored import SCALES, Stored
from altopt.optim.slots import Group
from altopt.optim.state import Moment

MOMENTUM = "momentum_buffer"
_FORMATS = {32: Float32, 8: EightBit, 4: FourBit}


def bits_for(group: Group, row_length: int) -> int:
    """A byte must not hold values of two rows, since a shard may end between them."""
    return max(int(group["state_bits"]), 8 * (row_length % 2))


def moment(group: Group, shape: tuple[int, ...]) -> Moment:
    return Moment(shape, _FORMATS[bits_for(group, shape[-1])](signed=True), may_be_packed=True)


def momentum_jobs(
    plan: Plan,
    state: Mapping[str, Tensor],
    seed: Seed,
    grad: Tensor,
    direction: Tensor,
    options: tuple[int, bool, float],
    skipped: int = 0,
    norms: Tensor | None = None,
) -> list[MomentumJob]:
    """The jobs for the flat `grad` and `direction`. `options` are the bits, `nesterov` and the momentum.

    `seed` has the offset of this process's part of the state, of which the first `skipped` values are left out.
    With `norms`, the rest must begin on a block's edge.
    """
    format, start, jobs = _FORMATS[options[0]](signed=True), seed.offset + skipped, []
    stored = Stored(format, state[MOMENTUM], state.get(MOMENTUM + SCALES, grad[:0]), seed.offset)
    # A kernel's blocks start at its first element, so a shard's leading part of a block is a job of its own.
    lead = min(len(grad), -start % (format.block or 1))
    for first, stop in filter(lambda ends: ends[0] < ends[1], [(0, lead), (lead, len(grad))]):
        _, values, scales, _ = stored.part(range(start + first, start + stop))
        own_norms = plan.scratch((block_count(stop - first, BLOCK_SIZES[options[0]]),)) if norms is None else norms
        tensors = grad[first:stop], values, scales if format.block else None, direction[first:stop], own_norms
        jobs.append(MomentumJob(*tensors, *options, seed._replace(offset=start + first)))
    return jobs
