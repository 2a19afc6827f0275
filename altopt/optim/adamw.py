"""AdamW on 8-bit or fp32 moments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from altopt.kernels.backends import Backend
from altopt.kernels.jobs.adam import AdamJob
from altopt.kernels.jobs.rules import AdamRule, Origin, StepNumbers, WeightRule, adam_rule
from altopt.optim import moments
from altopt.optim.adam_batch import run_adam
from altopt.optim.base import KernelOptimizer
from altopt.optim.options import check_betas, check_choice, check_flag, check_integer, check_number
from altopt.optim.percentile import HISTORY, clipping_scale
from altopt.optim.saved_state import restored_state
from altopt.optim.shards import local, own_elements, own_shape, shard_of
from altopt.optim.slots import Field, Layout, Slot


class AdamW(KernelOptimizer):
    """The unprojected update, which GaLore extends and the local methods step their blocks with."""

    _algorithm = "adamw"
    _kept_keys: ClassVar[tuple[str, ...]] = ("state_bits", "min_8bit_size", "is_paged", "percentile_clipping")
    _torch_eps: ClassVar[bool] = True
    """Whether `eps` is added after the bias correction of `√V`, as torch does, or before, as galore-torch does."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        correct_bias: bool = True,
        state_bits: int = 32,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        is_paged: bool = False,
        stochastic_rounding: bool = True,
        backend: str = "auto",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "correct_bias": correct_bias,
            "state_bits": state_bits,
            "min_8bit_size": min_8bit_size,
            "percentile_clipping": percentile_clipping,
            "is_paged": is_paged,
            "stochastic_rounding": stochastic_rounding,
        }
        super().__init__(params, defaults, backend)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_betas(group["betas"])
        check_number("eps", group["eps"])
        check_choice("state_bits", group["state_bits"], (8, 32))
        check_integer("min_8bit_size", group["min_8bit_size"], 0)
        check_integer("percentile_clipping", group["percentile_clipping"], 1, 100)
        check_flag("correct_bias", group["correct_bias"])
        check_flag("is_paged", group["is_paged"])
        if group.get("amsgrad") or group.get("maximize"):
            raise ValueError("amsgrad and maximize are not offered")

    def _check_slot(self, slot: Slot) -> None:
        super()._check_slot(slot)
        if (state := self.state.get(slot.param)) and not self._fits(slot, state):
            raise ValueError(f"{slot.name} changed its shape, rank, proj_type or residual after its first step")
        if state and state["exp_avg"].device != slot.param.device and not state["exp_avg"].is_pinned():
            raise ValueError(
                f"{slot.name} moved to {slot.param.device} after its first step; "
                "optimizer.load_state_dict(optimizer.state_dict()) moves its state too"
            )

    def _fits(self, slot: Slot, state: dict[str, Any]) -> bool:
        return state["exp_avg"].shape == own_shape(shard_of(slot.param), self._moment_shape(slot))

    def _moment_shape(self, slot: Slot) -> tuple[int, ...]:
        return tuple(slot.param.shape)

    def _wants_8_bits(self, slot: Slot) -> bool:
        return slot.group["state_bits"] == 8 and math.prod(self._moment_shape(slot)) >= slot.group["min_8bit_size"]

    def _layout(self, slot: Slot) -> Layout:
        return self._layout_for(slot, self._wants_8_bits(slot), slot.group["percentile_clipping"] < 100)

    def _layout_for(self, slot: Slot, quantized: bool, clipped: bool) -> Layout:
        layout: Layout = {"step": 0, **moments.moment_layout(self._moment_shape(slot), quantized)}
        if clipped:
            layout["grad_norms"] = Field((HISTORY,))
        return layout

    def _update(self, slots: Sequence[Slot], backend: Backend) -> None:
        groups = {id(slot.group): slot.group for slot in slots}
        moves, work = {key: self._move(group) for key, group in groups.items()}, []
        for slot in slots:
            self._state(slot)["step"] += 1
            work.append((slot, self._adam_job(slot, local(slot.grad), local(slot.param), moves[id(slot.group)])))
        run_adam(backend, work, self._skips)

    def _step_numbers(self, slot: Slot, step: int) -> StepNumbers:
        return StepNumbers(step, *self._rule(slot.group, step), *self._move(slot.group, self._scale(slot))[:2])

    def _scale(self, slot: Slot) -> float:
        """Of the learning rate, but not of the decay."""
        return 1.0

    def _rule(self, group: dict[str, Any], step: int) -> AdamRule:
        beta1, beta2 = group["betas"]
        return adam_rule(step, float(beta1), float(beta2), float(group["eps"]), group["correct_bias"], self._torch_eps)

    @staticmethod
    def _move(group: dict[str, Any], scale: float = 1.0) -> WeightRule:
        lr = float(group["lr"])
        return WeightRule(lr * scale, 1 - lr * float(group["weight_decay"]), bool(group["stochastic_rounding"]))

    def _adam_job(self, slot: Slot, grad: Tensor, target: Tensor, move: WeightRule | None) -> AdamJob:
        """The job for this process's part of the moments; the step has been counted already."""
        group, state, shard = slot.group, self.state[slot.param], shard_of(slot.param)
        step, scale = state["step"], None
        if group["percentile_clipping"] < 100:
            if "grad_norms" not in state:  # Switched on in the middle of a run.
                state["grad_norms"] = torch.zeros(HISTORY, dtype=torch.float32, device=grad.device)
            scale = clipping_scale(grad, shard, state["grad_norms"], step, group["percentile_clipping"])
        origin = Origin(slot.position, step, own_elements(shard, self._moment_shape(slot)).start if shard else 0)
        return AdamJob(grad, target, moments.moments_in(state), self._rule(group, step), origin, move, scale)

    def _new_state(self, slot: Slot) -> dict[str, Any]:
        return self._settled(slot, super()._new_state(slot))

    def _check_saved(self, slot: Slot, saved: Mapping[str, Any]) -> None:
        if self._wants_8_bits(slot) and not moments.is_quantized(saved):
            raise ValueError(
                f"{slot.name} was saved with 8-bit moments, but they arrive without their scales. "
                "torch.distributed.checkpoint cannot change their width: load with the width that they were saved in"
            )

    def _restored(self, slot: Slot, saved: Mapping[str, Any]) -> dict[str, Any]:
        layout = self._layout_for(slot, moments.is_quantized(saved), "grad_norms" in saved)
        return self._settled(slot, restored_state(slot, layout, saved))

    def _settled(self, slot: Slot, state: dict[str, Any]) -> dict[str, Any]:
        """State in the saved layout, brought to this process's blocks and the group's width and memory."""
        elements = own_elements(shard_of(slot.param), self._moment_shape(slot))
        moments.keep_own_blocks(state, elements)
        moments.set_width(state, self._wants_8_bits(slot), elements.start)
        if slot.group["is_paged"] and not slot.param.is_cpu:
            state |= {key: state[key].cpu().pin_memory() for key in moments.MOMENT_KEYS if key in state}
        return state

    def _saved(self, slot: Slot, state: dict[str, Any]) -> dict[str, Any]:
        if slot.group["is_paged"] and not slot.param.is_cpu:
            torch.accelerator.synchronize(slot.param.device)  # The last step's moments may still be on their way.
        if moments.is_quantized(state) and (shard := shard_of(slot.param)):
            state = moments.with_whole_blocks(state, shard, self._moment_shape(slot), slot.param.device)
        return super()._saved(slot, state)
