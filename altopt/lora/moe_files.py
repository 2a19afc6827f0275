"""Saving expert adapters on their own, and loading them from that file or from a saved model's folder."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from altopt._warnings import warn
from altopt.lora import model_folder, moe
from altopt.lora.experts import ExpertAdapters
from altopt.models.kinds import is_pretrained_model
from altopt.optim.saved_groups import check_format_version
from altopt.optim.shards import is_dtensor

_METADATA_KEY = "altopt.moe_lora"


def save_moe_lora(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the experts, gates and options to one file, with any other trainable parameter, such as a head.

    Under FSDP2 every process calls this, and the first writes.
    """
    import safetensors.torch  # On first use, to keep `import altopt` light.

    layers = moe.required_adapters(model)
    params: dict[str, Any] = {key: param for name in layers for key, param in _keyed(name, layers[name]).items()}
    params |= {key: param for key, param in moe.base_parameters(model).items() if param.requires_grad}
    tensors = {key: (p.full_tensor() if is_dtensor(p) else p).detach().cpu().contiguous() for key, p in params.items()}
    if any(map(is_dtensor, params.values())) and torch.distributed.get_rank():
        return
    partial = Path(f"{path}.{os.getpid()}.partial")  # So that a failure leaves an earlier file whole.
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, partial, {_METADATA_KEY: json.dumps(moe.described(layers))})
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_moe_lora(model: moe.Model, path: str | os.PathLike[str]) -> moe.Model:
    """Load `save_moe_lora`'s file, or the folder of `save_pretrained`, `Trainer.save_model` or a checkpoint.

    Layers that have no adapters yet get them, as from `add_moe_lora`. A folder's other weights are loaded too, since a
    head may have trained. What does not fit changes nothing. Returns the model.
    """
    import safetensors

    try:
        (_load_folder if os.path.isdir(path) else _load_file)(model, Path(path))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file, or holds one that is not: {error}") from error
    return model


def _load_file(model: nn.Module, path: Path) -> None:
    import safetensors.torch

    with safetensors.safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
    if _METADATA_KEY not in metadata:
        raise ValueError(f"{path} was not written by save_moe_lora; for a whole saved model, name its folder")
    added, params = _adapters_for(model, json.loads(metadata[_METADATA_KEY]), path)
    tensors, base = safetensors.torch.load_file(path), moe.base_parameters(model)
    if strays := tensors.keys() - params.keys() - base.keys():
        raise ValueError(f"{path} has {min(strays)!r}, and the model has no such parameter")
    trained = {key: param for key, param in base.items() if key in tensors}
    _copy(params | trained, tensors)
    if added:
        moe.attach(model, added)
        for param in trained.values():
            param.requires_grad_()


def _load_folder(model: nn.Module, folder: Path) -> None:
    layers = moe.named_layers(model)
    root, described = layers[""], model_folder.described_in(folder)
    if described is None and any(isinstance(layer, ExpertAdapters) for layer in layers.values()):
        described = moe.described(moe.required_adapters(model))
    elif described:
        described |= {"layers": _from_the_top(described["layers"], layers)}
    added, params = _adapters_for(model, described, folder) if described else ({}, {})
    live = {key: value for key, value in root.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    tensors = model_folder.SavedWeights(folder, root, list(params | live))
    if not (experts := set(_of_experts(tensors))):
        raise ValueError(f"the model in {folder} was saved without experts")
    if described is None:
        raise ValueError(
            f"{folder} has experts, but no config with their options; call add_moe_lora as in training first"
        )
    if strays := experts - params.keys():
        raise ValueError(f"{folder} has {min(strays)!r}, and the model has no such adapters")
    # A quantized weight cannot have trained, and the folder may hold it in another form.
    base = {key: value for key, value in live.items() if key in tensors and value.is_floating_point()}
    _copy(base | params, tensors)
    if added:
        moe.attach(model, added)
    was_loaded = Path(getattr(root, "name_or_path", "")).resolve() == folder.resolve()
    if not was_loaded and (unused := tensors.keys() - live.keys() - params.keys()):
        warn(f"{min(unused)!r} and its like in {folder} were not loaded; if they trained, use from_pretrained first")


def _from_the_top(options: dict[str, Any], layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Experts that were added to a model's body are named from there, in the config that it shares with the model."""
    bodies = (f"{name}." if name else "" for name, layer in layers.items() if is_pretrained_model(layer))
    prefix = next((body for body in bodies if all(body + name in layers for name in options)), "")
    return {prefix + name: each for name, each in options.items()}


def _of_experts(keys: Iterable[str]) -> Iterable[str]:
    return (key for key in keys if moe.CHILD_NAME in key.split("."))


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


@torch.no_grad()
def _copy(params: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
    for key, param in params.items():
        _check_fits(key, param, tensors.get(key))
    for key, param in params.items():
        param.copy_(tensors[key])


def _keyed(layer_name: str, adapters: ExpertAdapters) -> dict[str, nn.Parameter]:
    return dict(adapters.named_parameters(prefix=f"{layer_name}.{moe.CHILD_NAME}".lstrip(".")))


def _check_fits(key: str, param: Tensor, saved: Tensor | None) -> None:
    if is_dtensor(param):
        raise ValueError(f"{key} is sharded; load the adapters before fully_shard")
    if saved is None or saved.shape != param.shape:
        found = "missing" if saved is None else f"of shape {tuple(saved.shape)}"
        raise ValueError(f"the saved {key} is {found}; the model's is of shape {tuple(param.shape)}")
    if isinstance(param, nn.Parameter) and not saved.isfinite().all():
        raise ValueError(f"the saved {key} is not finite")
