"""The peers' layouts of one parameter's state, read into one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt._compat import BITSANDBYTES_STATE
from altopt.optim.formats.base import Float32
from altopt.optim.formats.coded import CodeTable
from altopt.optim.formats.stored import Stored

_BLOCK_SIZES = (256, 2048)  # The second is that of older bitsandbytes.
_ADAM_KEYS = (
    {"step", "exp_avg", "exp_avg_sq"},
    {"step", "state1", "state2"},
    {"step", "state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2"},
)
_TELLING_OPTIONS = {"trust_clip": "LAMB", "max_coeff": "LAMB", "use_nvlamb": "LAMB", "scale_type": "APOLLO"}
"""Group keys of optimizers whose state has Adam's keys."""


class Entry(NamedTuple):
    """One saved parameter. If it never had a gradient, its state is empty."""

    key: Any
    name: str | None
    group: Mapping[str, Any]
    state: Mapping[str, Any]

    @property
    def label(self) -> str:
        return f"the checkpoint's parameter {self.name or self.key!r}"

    @property
    def step(self) -> int:
        return 0 if self.is_muon else int(self.state["step"])  # torch's Muon keeps no count.

    @property
    def is_muon(self) -> bool:
        return "ns_steps" in self.group

    @property
    def is_projected(self) -> bool:
        return "projector" in self.state

    def bases(self) -> dict[bool, Tensor]:
        """The projector's bases, with their vectors in columns. The key of the left one is True."""
        projector, (rows, columns) = self.state["projector"], self._stored(1).shape
        saved = projector.ortho_matrix
        if projector.proj_type == "full":
            return {True: saved[0], False: saved[1].mT}
        # The parameter's shape is not saved, but whatever spans its long side shows which side that is.
        is_left = {"left": True, "right": False, "std": rows < columns, "reverse_std": len(saved) >= saved.shape[1]}
        return {True: saved} if is_left[projector.proj_type] else {False: saved.mT}

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The parameter's shape, as far as its state tells."""
        if not self.state:
            return None
        stored = tuple(self._stored(1).shape)
        if not self.is_projected:
            return stored
        bases = self.bases()
        return len(bases[True]) if True in bases else stored[0], len(bases[False]) if False in bases else stored[1]

    def moment(self, number: int) -> Stored:
        """The first or second moment, as it was saved. Loading converts it slab by slab."""
        stored, signed = self._stored(number).detach(), number == 1
        if stored.is_floating_point():
            return Stored(Float32(signed), stored, torch.empty(0))
        code_map, absmax = self.state.get(f"qmap{number}"), self.state.get(f"absmax{number}")
        if stored.dtype == torch.uint8 and isinstance(code_map, Tensor) and isinstance(absmax, Tensor):
            for size in _BLOCK_SIZES:
                fits = code_map.shape == (256,) and absmax.shape == (-(-stored.numel() // size),)
                if fits and code_map.isfinite().all() and (signed or code_map.min() >= 0):
                    return Stored(CodeTable(signed, tuple(code_map.tolist()), size), stored, absmax.float())
        raise ValueError(f"the 8-bit moments of {self.label} do not fit their code map and absolute maxima")

    def _stored(self, number: int) -> Tensor:
        if self.is_muon:
            return self.state["momentum_buffer"]
        return self.state.get(f"state{number}", self.state.get(("exp_avg", "exp_avg_sq")[number - 1]))


def entries_by_group(saved: Mapping[str, Any]) -> list[list[Entry]]:
    if not any(saved["state"].values()):
        raise ValueError("the checkpoint has no state: it was saved before the first step, or in a layerwise mode")
    groups = []
    for group in saved["param_groups"]:
        _check_algorithm(group)
        names = group.get("param_names") or [None] * len(group["params"])
        keyed = zip(group["params"], names, strict=True)
        groups.append([_entry(key, name, group, saved["state"].get(key, {})) for key, name in keyed])
    if strays := set(saved["state"]) - {entry.key for entries in groups for entry in entries}:
        raise ValueError(f"the checkpoint has state for parameters that are in no group: {sorted(strays, key=str)}")
    return groups


def _check_algorithm(group: Mapping[str, Any]) -> None:
    if "format_version" in group:
        raise ValueError("this state was saved by altopt; pass it to optimizer.load_state_dict")
    is_radam = "decoupled_weight_decay" in group and group.keys().isdisjoint(("amsgrad", "momentum_decay"))
    if other := next((name for key, name in _TELLING_OPTIONS.items() if key in group), "RAdam" * is_radam):
        raise ValueError(f"the checkpoint was trained with {other}, which is not AdamW")
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise ValueError(f"the checkpoint was trained with {option}=True, and such state is not converted")
    if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
        raise ValueError("the checkpoint was trained with Adam's L2 penalty; altopt has only AdamW's decoupled decay")


def _entry(key: Any, name: str | None, group: Mapping[str, Any], saved: Mapping[str, Any]) -> Entry:
    state = {**saved, **saved.get(BITSANDBYTES_STATE, {})}
    state.pop(BITSANDBYTES_STATE, None)
    entry = Entry(key, name, group, state)
    if not state or (entry.is_muon and set(state) == {"momentum_buffer"} and torch.is_tensor(entry._stored(1))):
        return entry
    # The norms that bitsandbytes' clipping keeps are no part of Adam's state, and build up again.
    if entry.is_muon or set(state) - {"projector", "gnorm_vec"} not in _ADAM_KEYS:
        raise ValueError(
            f"{entry.label} has the state {sorted(state)}, which is not that of torch's AdamW or Muon, "
            "bitsandbytes' block-wise AdamW8bit or galore-torch"
        )
    first, second = entry._stored(1), entry._stored(2)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape):
        raise ValueError(f"the moments of {entry.label} are not two tensors of one shape")
    if entry.is_projected and not (first.ndim == 2 and _is_matrix_projector(state["projector"])):
        raise ValueError(f"the projector of {entry.label} is not galore-torch's, or has no basis")
    return entry


def _is_matrix_projector(projector: Any) -> bool:
    kind, saved = getattr(projector, "proj_type", None), getattr(projector, "ortho_matrix", None)
    bases = saved if kind == "full" and isinstance(saved, list) and len(saved) == 2 else [saved]
    has_bases = all(isinstance(basis, Tensor) and basis.ndim == 2 for basis in bases)
    return has_bases and kind in (("full",) if len(bases) == 2 else ("std", "reverse_std", "left", "right"))
