"""The options of a projected group, how they read a parameter as matrices, and the shapes of what is kept for it."""

import math
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.models.matrices import read_as_matrices
from altopt.optim.options import Check, check_choice, check_flag, check_integer, check_number
from altopt.optim.slots import Group, Slot
from altopt.optim.state import Count, Field, Layout

Bases = dict[bool, Tensor]
"""A matrix's bases by side, in the order in which they apply. True is the left side."""
BASIS_KEYS = {True: "left_basis", False: "right_basis"}
GROUP_DEFAULTS = {
    "update_proj_gap": 200,
    "scale": 1.0,
    "proj_type": "std",
    "refresh": "auto",
    "residual": False,
    "residual_limiter": True,
    "convolution": False,
}


def _auto_or(check: Check, name: str, value: Any) -> None:
    if not isinstance(value, str):
        check(name, value)
    elif value != "auto":
        raise ValueError(f"{name} must be a number or 'auto', not {value!r}")


PROJECTION_OPTIONS: dict[str, Check] = {
    "rank": partial(check_integer, low=1),
    "update_proj_gap": partial(_auto_or, partial(check_integer, low=1)),
    "scale": partial(_auto_or, check_number),
    "proj_type": partial(check_choice, choices=("std", "reverse_std", "left", "right", "full")),
    "refresh": partial(check_choice, choices=("auto", "svd")),
    **dict.fromkeys(("residual", "residual_limiter", "convolution"), check_flag),
}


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
    """The projections in the order in which they apply. True is the left one."""

    @property
    def projected_shape(self) -> tuple[int, ...]:
        """The shape of the projected gradient. A left projection is kept transposed, so kernels know one layout."""
        rows = self.rank if len(self.sides) == 2 else self.width if self.sides[0] else self.height
        return (*self.stack, rows, self.rank)

    @property
    def shrinkage(self) -> float:
        """A projected update has fewer entries than a whole one, and so is this many times smaller."""
        return math.sqrt(self.height * self.width / math.prod(self.projected_shape[-2:]))

    @property
    def is_vocabulary(self) -> bool:
        """Whether the matrix is so tall and large that its gradient is not formed even for a refresh."""
        return self.height >= min(8 * self.width, max(self.width, 30_000)) and self.height * self.width >= 1 << 22

    def basis_shape(self, left: bool) -> tuple[int, ...]:
        return (*self.stack, self.height if left else self.width, self.rank)

    def layout(self) -> Layout:
        bases = {BASIS_KEYS[left]: Field(self.basis_shape(left), split=True, signed=True) for left in self.sides}
        return {"waiting": Field((math.prod(self.stack),), torch.uint8), "waiting_count": Count(False), **bases}

    def bases_in(self, state: Any) -> Bases:
        """This process's part of them."""
        return {left: state[BASIS_KEYS[left]] for left in self.sides}

    def matrices(self, tensor: Tensor) -> Tensor:
        """A weight or gradient as a matrix or a stack: a copy only for a convolution whose strides allow no view."""
        return tensor if tensor.ndim == len(self.stack) + 2 else tensor.flatten(1)


def geometry_in(group: Group, param: Tensor) -> Geometry | None:
    """None for a parameter that is not projected."""
    if "rank" not in group:
        return None
    return _geometry(param.shape, group["rank"], group.get("proj_type", "std"), group.get("convolution", False))


def geometry_of(slot: Slot) -> Geometry | None:
    return geometry_in(slot.group, slot.param)


def projected_geometry(slot: Slot) -> Geometry:
    geometry = geometry_of(slot)
    assert geometry is not None, "the projection takes no other parameter"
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
    return Geometry(stack, height, width, min(int(rank), height, width), sides)
