"""Switching the low-rank backward pass on and off."""

import functools
import weakref
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from altopt._compat import never_traced
from altopt.low_rank.blocks import sharded_modules_in
from altopt.low_rank.expert_layers import ExpertsLayer
from altopt.low_rank.experts import ProjectedExperts
from altopt.low_rank.geometry import geometry_of, projected_geometry
from altopt.low_rank.layers import Covered, LowRankLayer, can_stand_in
from altopt.low_rank.replicas import Replicas
from altopt.low_rank.rule import Projected, refuse_residual
from altopt.low_rank.tiling import data_groups_of, tiling_in
from altopt.low_rank.weight import ProjectedWeight
from altopt.models.kinds import unwrapped_model
from altopt.models.stand_in import data_parallel_refusal, installed_in, stand_ins_in
from altopt.optim.optimizer import RuleOptimizer, unwrapped
from altopt.optim.slots import Slot, check_placement


def low_rank_backward(model: nn.Module, optimizer: Optimizer) -> "LowRankHandle":
    """From now on, `backward()` computes only the part of each projected weight's gradient that `optimizer` reads.

    >>> import altopt, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    >>> optimizer = altopt.AdamW8bit(altopt.galore_param_groups(model, rank=16, scale=1), lr=1e-3)
    >>> with altopt.low_rank_backward(model, optimizer):
    ...     model(torch.randn(8, 64)).square().mean().backward()
    ...     optimizer.step()

    The loop needs no other change; clipping sees the norm of the projected gradient. Call it before or after DDP, and
    after `fully_shard` or tensor parallelism. `handle.remove()` ends it, as does leaving `with handle:`.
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
    _check_splits(model, projected)
    return LowRankHandle(model, inner, rule)


def _check_splits(model: nn.Module, slots: list[Slot]) -> None:
    owners, kinds = _owners_in(model), set()
    for slot in slots:
        groups = data_groups_of(slot.param, [module for module, _ in owners[slot.param]])
        tiling = tiling_in(projected_geometry(slot), slot.param, slot.name, groups)
        if tiling.geometry.stack and tiling.tile_groups:
            raise ValueError(
                f"the experts of {slot.name} are split among processes, which low_rank_backward cannot follow; "
                "shard them with FSDP2 alone, or pass low_rank_backward=False"
            )
        if tiling.is_split and not groups and sharded_modules_in(model):
            raise ValueError(
                f"{slot.name} is split, and then replicated or ignored by FSDP2, which low_rank_backward cannot "
                "follow; give it to fully_shard, or pass low_rank_backward=False"
            )
        kinds.add(tuple(tuple(dist.get_process_group_ranks(group)) for group in groups))
    if len(kinds) > 1:
        raise ValueError("FSDP2 must shard all projected weights over the same processes, or none of them")


def _projected(optimizer: RuleOptimizer) -> list[Slot]:
    """The frozen ones too."""
    return [slot._replace(grad=None) for slot in optimizer.slots() if geometry_of(slot)]


def _owners_in(model: nn.Module) -> dict[Any, list[tuple[nn.Module, str]]]:
    owners: dict[Any, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(param, []).append((module, name))
    return owners


def _stand_in_for(module: nn.Module, weights: dict[str, ProjectedWeight], handle: "LowRankHandle") -> Covered:
    """Any weight that a layer's stand-in does not know is projected as its whole gradient arrives."""
    if "weight" in weights and can_stand_in(module):
        return LowRankLayer(module, weights["weight"], handle)
    if stacks := {name: weight for name, weight in weights.items() if weight.geometry.stack}:
        return ExpertsLayer(module, stacks, handle)
    return Covered(module, handle)


def handles_in(model: nn.Module) -> set["LowRankHandle"]:
    return {layer.handle for layer in stand_ins_in(model, Covered)}


def _check_combination(model: nn.Module, optimizer: RuleOptimizer, rule: Projected) -> None:
    installed = installed_in(model)
    if rule.low_rank_pass() or Covered.installed_by in installed:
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


class LowRankHandle:
    """What `low_rank_backward` returns. The model's layers keep it alive, and it keeps the optimizer alive."""

    def __init__(self, model: nn.Module, optimizer: RuleOptimizer, rule: Projected) -> None:
        self.optimizer, self._rule, self._model = optimizer, rule, weakref.ref(model)
        self._switch_on(model)

    def _switch_on(self, model: nn.Module) -> None:
        owners, reference, self._replicas = _owners_in(model), weakref.ref(self), Replicas(model)
        self._weights, self._layers = list[ProjectedWeight](), weakref.WeakSet[Covered]()
        by_module: dict[nn.Module, dict[str, ProjectedWeight]] = {}
        for slot in _projected(self.optimizer):
            kind = ProjectedExperts if projected_geometry(slot).stack else ProjectedWeight
            self._weights.append(weight := kind(self.optimizer, slot, self._replicas, owners[slot.param]))
            for module, name in owners[slot.param]:
                by_module.setdefault(module, {})[name] = weight
        for module, weights in by_module.items():
            self._layers.add(layer := _stand_in_for(module, weights, self))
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
            if (model := self._model()) is not None and _projected(self.optimizer):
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
