"""How a parameter is read as matrices, and the shapes of what GaLore keeps for it."""

import math
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from altopt.models.matrices import read_as_matrices
from altopt.optim.options import Check, check_choice, check_flag, check_integer, check_number
from altopt.optim.slots import Group, Slot
from altopt.optim.state import Count, Field, Layout

GROUP_DEFAULTS = {
    "update_proj_gap": 200,
    "scale": 1.0,
    "proj_type": "std",
    "refresh": "auto",
    "residual": False,
    "residual_limiter": True,
    "convolution": False,
}
PROJECTION_OPTIONS: dict[str, Check] = {
    "rank": partial(check_integer, low=1),
    "update_proj_gap": partial(check_integer, low=1),
    "scale": check_number,
    "proj_type": partial(check_choice, choices=("std", "reverse_std", "left", "right", "full")),
    "refresh": partial(check_choice, choices=("auto", "svd")),
    **dict.fromkeys(("residual", "residual_limiter", "convolution"), check_flag),
}
BASIS_KEYS = {True: "left_basis", False: "right_basis"}


def check_projection_options(group: Group) -> None:
    for key, check in PROJECTION_OPTIONS.items():
        check(key, group[key])
    if group["residual"] and group["proj_type"] == "full":
        raise ValueError("residual=True needs a one-sided projection, not proj_type='full'")


class Geometry(NamedTuple):
    stack: tuple[int, ...]
    """The number of experts, or nothing."""
    height: int
    width: int
    rank: int
    sides: tuple[bool, ...]
    """The projections in the order they are applied; True is the left one."""

    @property
    def moment_shape(self) -> tuple[int, ...]:
        """Left-projected moments are kept transposed, so that kernels know one layout."""
        rows = self.rank if len(self.sides) == 2 else self.width if self.sides[0] else self.height
        return (*self.stack, rows, self.rank)

    @property
    def mixes_rows(self) -> bool:
        """Whether the projection sums over the first dimension, which is the one that FSDP2 splits."""
        return self.sides[-1] and not self.stack

    def layout(self) -> Layout:
        bases = {}
        for left in self.sides:
            shape = (*self.stack, self.height if left else self.width, self.rank)
            bases[BASIS_KEYS[left]] = Field(shape, split=left or bool(self.stack), signed=True)
        return {"waiting": Field((math.prod(self.stack),), torch.uint8), "waiting_count": Count(False), **bases}

    def matrices(self, tensor: Tensor) -> Tensor:
        """A weight or gradient as a matrix or a stack: a copy only for a convolution whose strides allow no view."""
        return tensor if tensor.ndim == len(self.stack) + 2 else tensor.flatten(1)


def geometry_of(slot: Slot) -> Geometry | None:
    """None for a parameter that gets plain AdamW."""
    group = slot.group
    if "rank" not in group:
        return None
    options = group.get("proj_type", GROUP_DEFAULTS["proj_type"]), bool(group.get("convolution"))
    return _geometry(slot.param.shape, int(group["rank"]), *options)


def projected_geometry(slot: Slot) -> Geometry:
    geometry = geometry_of(slot)
    assert geometry is not None, "GaLore's rule takes no other parameter"
    return geometry


@lru_cache(maxsize=4096)
def _geometry(shape: tuple[int, ...], rank: int, proj_type: str, convolution: bool) -> Geometry | None:
    if len(shape) < 2 or 0 in shape:
        return None
    stack, height, width = read_as_matrices(shape, convolution)
    sides = {
        "left": (True,),
        "right": (False,),
        "full": (False, True),
        "std": (height < width,),
        "reverse_std": (height >= width,),
    }[proj_type]
    return Geometry(stack, height, width, min(rank, height, width), sides)
