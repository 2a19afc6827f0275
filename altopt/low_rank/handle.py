"""Switching the low-rank backward pass on and off."""

import functools
import weakref
from typing import Any, Self

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from altopt._compat import never_traced
from altopt.galore.geometry import geometry_of
from altopt.galore.optimizer import GaLore
from altopt.low_rank.layers import LowRankLayer, can_stand_in
from altopt.low_rank.replicas import Replicas
from altopt.low_rank.weight import LowRankWeight
from altopt.models.kinds import installed_in, unwrapped_model
from altopt.optim.optimizer import unwrapped
from altopt.optim.shards import is_dtensor
from altopt.optim.slots import Slot, check_placement


def low_rank_backward(model: nn.Module, optimizer: Optimizer) -> "LowRankHandle":
    """From now on, `backward()` computes only the part of each projected weight's gradient that `optimizer` reads.

    >>> import altopt, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    >>> optimizer = altopt.AdamW8bit(altopt.galore_param_groups(model, rank=16, scale=1), lr=1e-3)
    >>> with altopt.low_rank_backward(model, optimizer):
    ...     model(torch.randn(8, 64)).square().mean().backward()
    ...     optimizer.step()

    The loop needs no other change; clipping sees the norm of the projected gradient. It covers the weights of
    `nn.Linear`, `Conv1D` and `nn.Embedding`. Call it before or after DDP, and after `fully_shard`.
    `handle.remove()` ends it, as does leaving `with handle:`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"low_rank_backward takes the model first, not {type(model).__name__}")
    model, galore = unwrapped_model(model), unwrapped(optimizer)
    if not isinstance(galore, GaLore):
        raise TypeError(f"low_rank_backward needs one of altopt's GaLore optimizers, not {type(galore).__name__}")
    _check_combination(model, galore)
    projected = [slot._replace(grad=None) for slot in galore._slots() if geometry_of(slot) and slot.param.requires_grad]
    if not projected:
        raise ValueError("the optimizer projects nothing; build it on altopt.galore_param_groups(model, rank=...)")
    owned = set(model.parameters())
    for slot in projected:
        if slot.param not in owned:
            raise ValueError(
                f"the optimizer's {slot.name} is not one of this model's; pass the model that it trains, "
                "and build the optimizer after sharding or copying the model"
            )
        check_placement(slot)
    layers: dict[Tensor, list[nn.Module]] = {}
    for module in filter(can_stand_in, model.modules()):
        layers.setdefault(dict(module.named_parameters(recurse=False)).get("weight"), []).append(module)  # type: ignore[arg-type]
    if not (slots := [slot for slot in projected if slot.param in layers]):
        raise ValueError("none of the projected weights is that of an nn.Linear, a Conv1D or an nn.Embedding")
    if len({_ranks_of(slot.param) for slot in slots}) > 1:
        raise ValueError(
            "the projected weights must all be sharded over the same processes, or none of them be sharded"
        )
    return LowRankHandle(model, galore, slots, layers)


def _check_combination(model: nn.Module, optimizer: GaLore) -> None:
    installed = installed_in(model)
    if optimizer._check_backward is not None or LowRankLayer.installed_by in installed:
        raise ValueError("low_rank_backward is on already, for this model or this optimizer; remove() that one first")
    if installed:
        raise ValueError(
            f"low_rank_backward cannot be combined with {min(installed)}: both replace the layers' products"
        )
    if optimizer._stepper is not None:
        raise ValueError(
            "low_rank_backward cannot be combined with step_in_backward, and needs none; remove that first"
        )
    for rule in optimizer._rules:
        rule.check_low_rank_gradients(optimizer.param_groups, "low_rank_backward")
    for module in model.modules():
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise ValueError(f"the model contains a {type(module).__name__}; wrap the whole model in DDP, or use FSDP2")


def handles_in(model: nn.Module) -> set["LowRankHandle"]:
    forwards = (vars(module).get("forward") for module in model.modules())
    return {each.handle for each in forwards if isinstance(each, LowRankLayer)}


@never_traced
def _refuse_other_optimizer(reference: "weakref.ref[LowRankHandle]", optimizer: Optimizer, *_: Any) -> None:
    """It would step on gradients that were projected for another, as after a `Trainer` was interrupted."""
    if (handle := reference()) and optimizer.param_groups is not handle._optimizer.param_groups:
        ours = {layer.weight.param for layer in handle._layers}
        if any(param in ours for group in optimizer.param_groups for param in group["params"]):
            handle.remove()
            raise RuntimeError(
                f"low_rank_backward was still on for another optimizer than this {type(optimizer).__name__}. "
                "It is off now: zero the gradients, and start again"
            )


def _ranks_of(param: Any) -> frozenset[int]:
    return frozenset(param.device_mesh.mesh.flatten().tolist() if is_dtensor(param) else ())


class LowRankHandle:
    """What `low_rank_backward` returns."""

    def __init__(
        self, model: nn.Module, optimizer: GaLore, slots: list[Slot], layers: dict[Tensor, list[nn.Module]]
    ) -> None:
        self._optimizer, self._replicas = optimizer, Replicas(model)
        weights = self._replicas.weights = [LowRankWeight(optimizer, slot, self._replicas) for slot in slots]
        if weights[0].is_sharded:
            self._replicas.follow_mesh(weights[0].param.device_mesh)  # type: ignore[attr-defined]
        self._layers = [LowRankLayer(module, weight, self) for weight in weights for module in layers[weight.param]]
        for layer in self._layers:
            layer.module.forward = layer
            if not layer.weight.is_sharded:
                layer.watch(layer.weight.param)
        self._hook = model.register_forward_hook(self._replicas)
        optimizer._check_backward = self._check_parameters
        guard = register_optimizer_step_pre_hook(functools.partial(_refuse_other_optimizer, weakref.ref(self)))
        self._remove_guard = weakref.finalize(self, guard.remove)

    def remove(self) -> None:
        """Go back to whole gradients. Those that wait for a step become ordinary ones. Removing twice is harmless."""
        for layer in self._layers:
            layer.remove()
            layer.weight.give_back()
        self._layers = []
        self._hook.remove()
        self._remove_guard()
        self._replicas.release()
        if self._optimizer._check_backward == self._check_parameters:
            self._optimizer._check_backward = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()

    def _check_parameters(self) -> None:
        if any(layer.weight.slot.param is not layer.weight.param for layer in self._layers):
            raise RuntimeError(
                "the optimizer's parameters were replaced; call low_rank_backward after sharding the model"
            )
