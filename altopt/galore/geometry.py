"""How a parameter is read as matrices, and the shapes of what GaLore keeps for it."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.optim.options import check_choice, check_flag, check_integer, check_number
from altopt.optim.slots import Field, Layout, Slot

GROUP_DEFAULTS = {
    "update_proj_gap": 200,
    "scale": 1.0,
    "proj_type": "std",
    "refresh": "auto",
    "residual": False,
    "residual_limiter": True,
    "convolution": False,
}
BASIS_KEYS = {True: "left_basis", False: "right_basis"}


def check_projection_options(group: dict[str, Any]) -> None:
    check_integer("rank", group["rank"], 1)
    check_integer("update_proj_gap", group["update_proj_gap"], 1)
    check_number("scale", group["scale"])
    check_choice("proj_type", group["proj_type"], ("std", "reverse_std", "left", "right", "full"))
    check_choice("refresh", group["refresh"], ("auto", "svd"))
    check_flag("residual", group["residual"])
    check_flag("residual_limiter", group["residual_limiter"])
    check_flag("convolution", group["convolution"])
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
        waiting = Field((math.prod(self.stack),), torch.uint8)
        return {"waiting": waiting, "waiting_count": 0, **basis_fields(self)}

    def matrices(self, tensor: Tensor) -> Tensor:
        """A weight or gradient as a matrix or a stack: a copy only for a convolution whose strides allow no view."""
        return tensor if tensor.ndim == len(self.stack) + 2 else tensor.flatten(1)


@functools.lru_cache(maxsize=4096)
def basis_fields(geometry: Geometry) -> dict[str, Field]:
    stack, height, width, rank, sides = geometry
    return {
        BASIS_KEYS[left]: Field((*stack, height if left else width, rank), split=left or bool(stack)) for left in sides
    }


def geometry_of(slot: Slot) -> Geometry | None:
    """None for a parameter that gets plain AdamW."""
    group = slot.group
    if "rank" not in group:
        return None
    return _geometry(slot.param.shape, int(group["rank"]), group["proj_type"], group["convolution"])


@functools.lru_cache(maxsize=4096)
def _geometry(shape: tuple[int, ...], rank: int, proj_type: str, convolution: bool) -> Geometry | None:
    if len(shape) < 2 or 0 in shape:
        return None
    if len(shape) == 3 and not convolution:
        stack, height, width = tuple(shape[:1]), shape[1], shape[2]
    else:
        stack, height, width = (), shape[0], math.prod(shape[1:])
    sides = {
        "left": (True,),
        "right": (False,),
        "full": (False, True),
        "std": (height < width,),
        "reverse_std": (height >= width,),
    }[proj_type]
    return Geometry(stack, height, width, min(rank, height, width), sides)
