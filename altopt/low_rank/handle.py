"""Switching the low-rank backward pass on and off."""

import functools
import weakref
from typing import Any, Self

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from altopt._compat import never_traced
from altopt.low_rank.geometry import geometry_of
from altopt.low_rank.layers import LowRankLayer, can_stand_in
from altopt.low_rank.replicas import Replicas
from altopt.low_rank.rule import Projected, refuse_residual
from altopt.low_rank.weight import ProjectedWeight
from altopt.models.kinds import unwrapped_model
from altopt.models.stand_in import data_parallel_refusal, installed_in, stand_ins_in
from altopt.optim.optimizer import RuleOptimizer, unwrapped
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
    model, inner = unwrapped_model(model), unwrapped(optimizer)
    rule = next((each for each in getattr(inner, "rules", ()) if isinstance(each, Projected)), None)
    if rule is None or not isinstance(inner, RuleOptimizer):
        raise TypeError(f"low_rank_backward needs one of altopt's GaLore or Muon classes, not {type(inner).__name__}")
    _check_combination(model, inner, rule)
    projected, owned = _projected(inner), set(model.parameters())
    if not projected:
        raise ValueError("the optimizer projects nothing; build it on altopt.galore_param_groups(model, rank=...)")
    for slot in projected:
        if slot.param not in owned:
            raise ValueError(
                f"the optimizer's {slot.name} is not one of this model's; pass the model that it trains, "
                "and build the optimizer after sharding or copying the model"
            )
        check_placement(slot)
    if not (slots := coverable(model, inner)):
        raise ValueError("none of the projected weights is that of an nn.Linear, a Conv1D or an nn.Embedding")
    if len({_ranks_of(slot.param) for slot in slots}) > 1:
        raise ValueError("the projected weights must all be sharded over the same processes, or none be sharded")
    return LowRankHandle(model, inner, rule)


def coverable(model: nn.Module, optimizer: RuleOptimizer) -> list[Slot]:
    """The projected weights, frozen ones too, in layers that the pass can stand in for."""
    layers = _layers_by_weight(model)
    return [slot for slot in _projected(optimizer) if slot.param in layers]


def _projected(optimizer: RuleOptimizer) -> list[Slot]:
    return [slot._replace(grad=None) for slot in optimizer.slots() if geometry_of(slot)]


def _layers_by_weight(model: nn.Module) -> dict[Any, list[nn.Module]]:
    layers: dict[Any, list[nn.Module]] = {}
    for module in filter(can_stand_in, model.modules()):
        layers.setdefault(dict(module.named_parameters(recurse=False)).get("weight"), []).append(module)
    return layers


def handles_in(model: nn.Module) -> set["LowRankHandle"]:
    return {layer.handle for layer in stand_ins_in(model, LowRankLayer)}


def _check_combination(model: nn.Module, optimizer: RuleOptimizer, rule: Projected) -> None:
    installed = installed_in(model)
    if rule.low_rank_pass() or LowRankLayer.installed_by in installed:
        raise ValueError("low_rank_backward is on already, for this model or this optimizer; remove() that one first")
    if installed:
        raise ValueError(f"low_rank_backward cannot be combined with {min(installed)}: both replace the same layers")
    if optimizer.stepper is not None:
        raise ValueError("low_rank_backward cannot be combined with step_in_backward, and needs none; remove that")
    refuse_residual(optimizer.param_groups, "low_rank_backward")
    for module in model.modules():
        if isinstance(module, nn.DataParallel):
            raise ValueError(data_parallel_refusal("low_rank_backward"))
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError("the model contains a DistributedDataParallel; wrap the whole model in DDP, or use FSDP2")


def _ranks_of(param: Any) -> frozenset[int]:
    return frozenset(param.device_mesh.mesh.flatten().tolist() if is_dtensor(param) else ())


class LowRankHandle:
    """What `low_rank_backward` returns. The model's layers keep it alive, and it keeps the optimizer alive."""

    def __init__(self, model: nn.Module, optimizer: RuleOptimizer, rule: Projected) -> None:
        self.optimizer, self._rule, self._model = optimizer, rule, weakref.ref(model)
        self._switch_on(model)

    def _switch_on(self, model: nn.Module) -> None:
        layers, reference, self._replicas = _layers_by_weight(model), weakref.ref(self), Replicas(model)
        self._weights = [
            ProjectedWeight(self.optimizer, slot, self._replicas, is_tied=len(layers[slot.param]) > 1)
            for slot in coverable(model, self.optimizer)
        ]
        self._layers = weakref.WeakSet[LowRankLayer]()
        for weight in self._weights:
            for module in layers[weight.param]:
                self._layers.add(layer := LowRankLayer(module, weight, self))
                layer.install(is_root=module is model)
        self._replicas.keep_together(self._weights)
        self._rule.low_rank_pass = reference
        guard = register_optimizer_step_pre_hook(functools.partial(_refuse_other_optimizer, reference))
        self._remove_guard = weakref.finalize(self, guard.remove)

    @property
    def params(self) -> set[Tensor]:
        """The weights that it covers."""
        return {weight.param for weight in self._weights}

    def remove(self) -> None:
        """Go back to whole gradients. Those that wait for a step become ordinary ones. Removing twice is harmless."""
        for layer in self._layers:
            layer.remove()
        self._replicas.release()
        self._remove_guard()
        while self._weights:
            self._weights.pop().give_back()
        if self._rule.low_rank_pass() is self:
            self._rule.low_rank_pass = lambda: None

    def abandon(self) -> None:
        """Remove it and drop the gradients that wait, as after an interruption. Whole, they might not fit in memory."""
        for weight in self._weights:
            weight.param.grad = None
        self.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        self.abandon() if failure else self.remove()

    def follow_groups(self) -> None:
        """Let go of the weights that a loaded state has moved to a group without a rank."""
        if not self.params <= {slot.param for slot in self.optimizer.slots() if geometry_of(slot)}:
            self.remove()
            if (model := self._model()) is not None and coverable(model, self.optimizer):
                self._switch_on(model)

    def check_parameters(self) -> None:
        """Refuse a step after the optimizer's weights were replaced, since their gradients would all be whole."""
        for weight in self._weights:
            _ = weight.group


@never_traced
def _refuse_other_optimizer(reference: "weakref.ref[LowRankHandle]", optimizer: Optimizer, *_: Any) -> None:
    """Another optimizer would step on gradients that were projected for ours, as after a `Trainer` was interrupted."""
    if (handle := reference()) and optimizer.param_groups is not handle.optimizer.param_groups:
        ours = handle.params
        if any(param.requires_grad and param in ours for group in optimizer.param_groups for param in group["params"]):
            handle.abandon()
            raise RuntimeError(
                f"low_rank_backward was still on for another optimizer than this {type(optimizer).__name__}. "
                "It is off now: zero the gradients, and start again"
            )
