"""Saving and loading expert adapters on their own, as safetensors."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from altopt.lora import moe
from altopt.lora.experts import ExpertAdapters
from altopt.optim.saved_groups import check_format_version
from altopt.optim.shards import is_dtensor

_METADATA_KEY = "altopt.moe_lora"
_FORMAT_VERSION = 1


def save_moe_lora(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the experts, gates and options to one file, with any other trainable parameter, such as a head.

    Under FSDP2 every process calls this, and the first writes.
    """
    import safetensors.torch  # On first use, to keep `import altopt` light.

    layers = moe.required_adapters(model)
    params: dict[str, Any] = {key: param for name in layers for key, param in _keyed(name, layers[name]).items()}
    params |= {key: param for key, param in _base_parameters(model).items() if param.requires_grad}
    tensors = {key: (p.full_tensor() if is_dtensor(p) else p).detach().cpu().contiguous() for key, p in params.items()}
    if any(map(is_dtensor, params.values())) and torch.distributed.get_rank():
        return
    described = {"format_version": _FORMAT_VERSION, "layers": {name: each.options() for name, each in layers.items()}}
    partial = Path(f"{path}.{os.getpid()}.partial")  # So that a failure leaves an earlier file whole.
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, partial, {_METADATA_KEY: json.dumps(described)})
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_moe_lora(model: moe.Model, path: str | os.PathLike[str]) -> moe.Model:
    """Load what `save_moe_lora` wrote, and return the model.

    Layers that have no adapters yet get them, as from `add_moe_lora`. A file that does not fit changes nothing.
    """
    options_by_layer, tensors = _read(path)
    layers = moe.named_layers(model)
    if extra := [name for name in layers if hasattr(layers[name], moe.CHILD_NAME) and name not in options_by_layer]:
        raise ValueError(f"the model has expert adapters on {extra[0]!r}, and {path} has none for it")
    added: dict[nn.Module, ExpertAdapters] = {}
    params: dict[str, nn.Parameter] = {}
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
    base = _base_parameters(model)
    if strays := tensors.keys() - params.keys() - base.keys():
        raise ValueError(f"{path} has {min(strays)!r}, and the model has no such parameter")
    trained = {key: param for key, param in base.items() if key in tensors}
    params |= trained
    for key, param in params.items():
        _check_fits(key, param, tensors.get(key))
    with torch.no_grad():
        for key, param in params.items():
            param.copy_(tensors[key])
    if added:
        moe.attach(model, added)
        for param in trained.values():
            param.requires_grad_()
    return model


def _keyed(layer_name: str, adapters: ExpertAdapters) -> dict[str, nn.Parameter]:
    return dict(adapters.named_parameters(prefix=f"{layer_name}.{moe.CHILD_NAME}".lstrip(".")))


def _base_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """All but the adapters', each under its first name."""
    names: dict[nn.Parameter, str] = {}
    for prefix, layer in moe.named_layers(model).items():
        for name, param in () if isinstance(layer, ExpertAdapters) else layer.named_parameters(prefix, recurse=False):
            names.setdefault(param, name)
    return {name: param for param, name in names.items()}


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, dict[str, Any]], dict[str, Tensor]]:
    import safetensors

    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
        if _METADATA_KEY not in metadata:
            raise ValueError(f"{path} was not written by save_moe_lora")
        described = json.loads(metadata[_METADATA_KEY])
        check_format_version(described["format_version"], _FORMAT_VERSION, path)
        return described["layers"], safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error


def _check_fits(key: str, param: Tensor, saved: Tensor | None) -> None:
    if is_dtensor(param):
        raise ValueError(f"{key} is sharded; load the adapters before fully_shard")
    if saved is None or saved.shape != param.shape:
        found = "missing" if saved is None else f"of shape {tuple(saved.shape)}"
        raise ValueError(f"the saved {key} is {found}; the model's is of shape {tuple(param.shape)}")
    if not saved.isfinite().all():
        raise ValueError(f"the saved {key} is not finite")
