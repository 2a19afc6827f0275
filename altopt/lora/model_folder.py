"""A folder of `save_pretrained` or a `Trainer`: the experts are among its weights, and their options in its config."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from altopt._compat import names_when_saved
from altopt.models.kinds import is_pretrained_model

CONFIG_KEY = "altopt_moe_lora"
_WEIGHTS = "model.safetensors"


def note_in_config(model: Any, described: dict[str, Any]) -> None:
    """The model's `state_dict` has no room for them: a new key would keep older checkpoints from loading."""
    if not is_pretrained_model(model):
        return
    if described["layers"]:
        note = "from_pretrained leaves these experts out; then call altopt.lora.load_moe_lora(model, folder)"
        setattr(model.config, CONFIG_KEY, {"note": note, **described})
    elif hasattr(model.config, CONFIG_KEY):
        delattr(model.config, CONFIG_KEY)


def described_in(folder: Path) -> dict[str, Any] | None:
    config = folder / "config.json"
    return json.loads(config.read_bytes()).get(CONFIG_KEY) if config.exists() else None


class SavedWeights(Mapping[str, Tensor]):
    """Under the names that they have in the model. Each is read when it is asked for."""

    def __init__(self, folder: Path, model: Any, names: Sequence[str]) -> None:
        """`names` are all that the model has or will have."""
        import safetensors

        index = folder / f"{_WEIGHTS}.index.json"
        if not index.exists() and not (folder / _WEIGHTS).exists():
            raise FileNotFoundError(f"{folder} has no {_WEIGHTS}; name a saved model's folder, or save_moe_lora's file")
        files = (
            {_WEIGHTS} if (folder / _WEIGHTS).exists() else set(json.loads(index.read_bytes())["weight_map"].values())
        )
        opened = [safetensors.safe_open(folder / file, framework="pt") for file in sorted(files)]
        saved = {key: file for file in opened for key in file.keys()}  # noqa: SIM118  It is no dict.
        renamed = names_when_saved(model, names) if is_pretrained_model(model) else {}
        live = {key: name for name, key in renamed.items() if name not in saved}
        self._places = {live.get(key, key): (file, key) for key, file in saved.items()}

    def __getitem__(self, name: str) -> Tensor:
        file, key = self._places[name]
        return file.get_tensor(key)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
