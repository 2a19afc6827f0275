"""Opening a checkpoint without running anything in it."""

import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch


class _Projector:
    """It receives the attributes of galore-torch's pickled projector, whose own class is never imported."""


def optimizer_state_in(source: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    """`source` may also be a Trainer's checkpoint folder, or hold the optimizer's state under some key."""
    content = _read(Path(source)) if isinstance(source, str | os.PathLike) else source
    candidates = [content, *content.values()] if isinstance(content, Mapping) else []
    found = [each for each in candidates if _is_optimizer_state(each)]
    if len(found) != 1:
        raise ValueError(
            f"the checkpoint holds the state of {len(found)} optimizers; pass one dict with 'state' and 'param_groups'"
        )
    return found[0]


def _is_optimizer_state(value: Any) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("state"), Mapping):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(isinstance(group, Mapping) and "params" in group for group in groups)


def _read(path: Path) -> Any:
    if path.is_dir():
        path /= "optimizer.pt"
    stand_in = (_Projector, "galore_torch.galore_projector.GaLoreProjector")
    with path.open("rb") as file, torch.serialization.safe_globals([stand_in]):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # A damaged archive or pickle fails in many ways.
            named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
            if named:
                raise ValueError(f"{path} holds a pickled {named[1]}, and opening that would run its code") from error
            raise ValueError(f"{path} is truncated, damaged, or not written by torch.save") from error
