"""Saving expert adapters on their own, and loading them from that file or from a saved model's folder."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from altopt.lora import moe
from altopt.lora.experts import ExpertAdapters
from altopt.models.kinds import has_peft_adapters, is_pretrained_model, own_path
from altopt.models.roles import Role, matrices_of
from altopt.optim.saved_groups import check_format_version
from altopt.optim.shards import is_dtensor

Readers = dict[str, Callable[[], Tensor]]
"""A saved tensor is read when it is needed, since a folder holds the whole model."""

_METADATA_KEY = "altopt.moe_lora"
_WEIGHTS = "model.safetensors"


def save_moe_lora(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the experts, gates and options to one file, with any other trainable parameter.

    A transformers classifier's head is written even if it is frozen, since `from_pretrained` may have drawn it at
    random. Under FSDP2 every process calls this, and the first writes.
    """
    import safetensors.torch  # The import waits for the first use, since most programs save no experts.

    layers, root = moe.required_adapters(model), moe.named_layers(model)[""]
    heads = [each.owner for each in matrices_of(root) if each.role is Role.HEAD and is_pretrained_model(root)]
    of_heads = {param for head in heads for param in head.parameters() if param.is_floating_point()}
    base = {key: p for key, p in moe.base_parameters(model).items() if p.requires_grad or p in of_heads}
    described = moe.described(layers) | {"frozen": [key for key, param in base.items() if not param.requires_grad]}
    params: dict[str, Any] = {key: p for name in layers for key, p in _keyed(name, layers[name]).items()} | base
    tensors = {key: (p.full_tensor() if is_dtensor(p) else p).detach().cpu().contiguous() for key, p in params.items()}
    if any(map(is_dtensor, params.values())) and torch.distributed.get_rank():
        return
    partial = Path(f"{path}.{os.getpid()}.partial")  # A failure must leave an earlier file whole.
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, partial, {_METADATA_KEY: json.dumps(described)})
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_moe_lora(model: moe.Model, path: str | os.PathLike[str]) -> moe.Model:
    """Load `save_moe_lora`'s file, or the folder of `save_pretrained`, `Trainer.save_model` or a checkpoint.

    Layers that have no adapters yet get them, as from `add_moe_lora`. A folder's other weights are loaded too, and
    frozen, since a head may have trained. What does not fit changes nothing. A PEFT model gets its experts frozen; to
    train them further, load the file into `merge_and_unload()`'s result. Returns the model.
    """
    import safetensors

    try:
        (_load_folder if os.path.isdir(path) else _load_file)(model, Path(path))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file, or holds one that is not: {error}") from error
    return model


def _opened(path: Path) -> tuple[Readers, dict[str, str]]:
    """A file's tensors and metadata."""
    import safetensors

    file = safetensors.safe_open(path, framework="pt")
    return {key: functools.partial(file.get_tensor, key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118


def _load_file(model: nn.Module, path: Path) -> None:
    saved, metadata = _opened(path)
    if _METADATA_KEY not in metadata:
        raise ValueError(f"{path} was not written by save_moe_lora; for a whole saved model, name its folder")
    described, base = json.loads(metadata[_METADATA_KEY]), moe.base_parameters(model)
    frozen, is_peft = set(described.get("frozen", ())), has_peft_adapters(model)
    if not is_peft and all(key.startswith("base_model.model.") for key in saved):  # A PEFT model was merged since.
        saved = {".".join(own_path(key)): read for key, read in saved.items()}
        described["layers"] = {".".join(own_path(f"{name}.")[:-1]): each for name, each in described["layers"].items()}
    saved = {key: read for key, read in saved.items() if key in base or key not in frozen}
    added, params = _adapters_for(model, described, path)
    if strays := saved.keys() - params.keys() - base.keys():
        raise ValueError(f"{path} has {min(strays)!r}, and the model has no such parameter")
    _copy({key: base[key] for key in saved if key in base} | params, saved)
    if added:
        moe.attach(model, added)
        for key in saved.keys() & base.keys() - frozen:
            base[key].requires_grad_(not is_peft)


def _load_folder(model: nn.Module, folder: Path) -> None:
    layers, index, config = moe.named_layers(model), folder / f"{_WEIGHTS}.index.json", folder / "config.json"
    if not index.exists() and not (folder / _WEIGHTS).exists():
        raise FileNotFoundError(f"{folder} has no {_WEIGHTS}; name a saved model's folder, or save_moe_lora's file")
    files = {_WEIGHTS} if (folder / _WEIGHTS).exists() else set(json.loads(index.read_bytes())["weight_map"].values())
    saved = {key: read for file in files for key, read in _opened(folder / file)[0].items()}
    if not any(map(moe.is_of_experts, saved)):
        raise ValueError(f"the model in {folder} was saved without experts")
    if described := config.exists() and json.loads(config.read_bytes()).get(moe.CONFIG_KEY):
        described["layers"] = _from_the_top(described["layers"], layers)
    elif any(isinstance(layer, ExpertAdapters) for layer in layers.values()):
        described = moe.described(moe.required_adapters(model))
    else:
        raise ValueError(f"{folder} has no config with its experts' options; call add_moe_lora as in training first")
    added, params = _adapters_for(model, described, folder)
    live = {key: value for key, value in layers[""].state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    moe.restore_names(layers[""], saved, list(params | live))
    was_loaded = Path(getattr(layers[""], "name_or_path", "")).resolve() == folder.resolve()
    unknown = saved.keys() - params.keys() - live.keys()
    if strays := [key for key in unknown if moe.is_of_experts(key) or not was_loaded]:
        raise ValueError(f"{folder} has {min(strays)!r}, and the model has no such weight; use from_pretrained(folder)")
    # A quantized weight cannot have trained, and the folder may hold it in another form.
    _copy({key: value for key, value in live.items() if key in saved and value.is_floating_point()} | params, saved)
    if added:
        moe.attach(model, added)


def _from_the_top(options: dict[str, Any], layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Experts that were added to a model's body are named from there, in the config that it shares with the model."""
    bodies = (f"{name}." if name else "" for name, layer in layers.items() if is_pretrained_model(layer))
    prefix = next((body for body in bodies if all(body + name in layers for name in options)), "")
    return {prefix + name: each for name, each in options.items()}


def _adapters_for(
    model: nn.Module, described: Mapping[str, Any], path: Path
) -> tuple[dict[nn.Module, ExpertAdapters], dict[str, Tensor]]:
    """The adapters that are yet to be attached, and the parameters of all."""
    check_format_version(described["format_version"], moe.FORMAT_VERSION, path)
    layers, options_by_layer = moe.named_layers(model), described["layers"]
    if extra := [name for name in layers if hasattr(layers[name], moe.CHILD_NAME) and name not in options_by_layer]:
        raise ValueError(f"the model has expert adapters on {extra[0]!r}, and {path} has none for it")
    added: dict[nn.Module, ExpertAdapters] = {}
    params: dict[str, Tensor] = {}
    for name, options in options_by_layer.items():
        if name not in layers:
            raise ValueError(f"{path} has adapters for {name!r}, and the model has no such layer")
        moe.check_target(name, layers[name])
        adapters = getattr(layers[name], moe.CHILD_NAME, None)
        if adapters is None:
            adapters = added[layers[name]] = moe.new_adapters(layers[name], options)
        for key in ("num_experts", "rank", "top_k", "alpha"):  # The others matter only in training.
            if getattr(adapters, key) != options[key]:
                raise ValueError(f"{name!r} has {key}={getattr(adapters, key)}, but was saved with {options[key]}")
        params |= _keyed(name, adapters)
    return added, params


def _keyed(layer_name: str, adapters: ExpertAdapters) -> dict[str, nn.Parameter]:
    return dict(adapters.named_parameters(prefix=f"{layer_name}.{moe.CHILD_NAME}".lstrip(".")))


@torch.no_grad()
def _copy(params: Mapping[str, Tensor], saved: Readers) -> None:
    """Everything is checked before anything is copied."""
    for key, param in params.items():
        if is_dtensor(param):
            raise ValueError(f"{key} is sharded; load the adapters before fully_shard")
        tensor = saved[key]() if key in saved else None
        if tensor is None or tensor.shape != param.shape:
            found = "missing" if tensor is None else f"of shape {tuple(tensor.shape)}"
            raise ValueError(f"the saved {key} is {found}; the model's is of shape {tuple(param.shape)}")
        if isinstance(param, nn.Parameter) and not tensor.isfinite().all():
            raise ValueError(f"the saved {key} is not finite")
    for key, param in params.items():
        param.copy_(saved[key]())
