"""The ratios of one model, and their adaptation to a variance budget."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from altopt._warnings import warn
from altopt.kernels.backends import check_backend_name
from altopt.vcas import ratios
from altopt.vcas.arguments import VcasSampleArguments
from altopt.vcas.isolation import backward_to, same_random_numbers, scratch_state
from altopt.vcas.plan import Plan
from altopt.vcas.probe import Probe
from altopt.vcas.sampler import Sampler, seeded_generator
from altopt.vcas.saved_state import FORMAT_VERSION, checked_state


class VcasSampleScheme:
    """How much of a model's backward pass is kept.

    `act_ratio_sched` has the ratio of samples for each block, from the input up, and `w_ratio_list` the ratio of token
    rows for each linear layer in them. While `sample` is false, passes are exact; while `cal_var` is true, they are
    measured. The draws come from `generator`, whose `seed` defaults to torch's. With several processes, probes are
    averaged over `process_group` (default: all of them), so every one of them must probe.
    """

    s: float
    """The share of the samples' gradient norms that the kept ones are to hold."""
    fixed: bool
    sample: bool
    cal_var: bool
    _sampler: Sampler
    _probe: Probe | None
    _variances: Tensor | None
    _probes: int
    _flops_ratio_sum: float

    def __init__(
        self,
        args: VcasSampleArguments | None = None,
        *,
        backend: str = "auto",
        seed: int | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if args is not None and not isinstance(args, VcasSampleArguments):
            raise TypeError(f"args must be a VcasSampleArguments, not {type(args).__name__}")
        check_backend_name(backend)
        self.args = args or VcasSampleArguments()
        self.args.check()
        self.process_group = process_group
        self.act_ratio_sched: list[float] = []
        self.w_ratio_list: list[float] = []
        self._seed = torch.initial_seed() if seed is None else int(seed)
        self._backend = backend
        self._model: nn.Module | None = None
        self._blocks: list[Any] = []
        self._layers: list[Any] = []
        self._hooks: list[Any] = []
        self._layers_of_blocks: list[range] = []
        self._logged: set[str] = set()
        self._splits_by_sample: dict[Any, bool] = {}
        self._restart()

    @property
    def generator(self) -> torch.Generator:
        return self._sampler.generator

    def set_ratios(
        self,
        act: float | Sequence[float] | None = None,
        weight: float | Sequence[float] | None = None,
        *,
        fixed: bool = True,
    ) -> None:
        """Each is one number, or one for each block or layer. `VcasTrainer` does not adapt ratios that are `fixed`."""
        self._applied_model()
        act, weight = self.act_ratio_sched if act is None else act, self.w_ratio_list if weight is None else weight
        act = ratios.checked_ratios("act", act, len(self._blocks), rising=True)
        self.w_ratio_list = ratios.checked_ratios("weight", weight, len(self._layers))
        self.act_ratio_sched, self.fixed = act, fixed

    def adapt(
        self, loss_fn: Callable[[Any], Tensor], batches: Iterable[Any], *, loss_scale: float = 1.0
    ) -> dict[str, float]:
        """Probe the first `cal_var_m` of `batches`, move the ratios, and return the logs. Nothing else changes.

        Under fp16, pass the `GradScaler`'s scale as `loss_scale`.
        """
        model, m, sample = self._applied_model(), self.args.cal_var_m, self.sample
        self.args.check()
        if not any(layer.module.weight.requires_grad for layer in self._layers):
            raise ValueError("a probe measures the blocks' linear weights, and all of them are frozen; use set_ratios")
        if not 0 < loss_scale < float("inf"):
            raise ValueError(f"loss_scale must be positive and finite, not {loss_scale!r}")
        self.reset()
        try:
            self.cal_var, taken = True, 0
            with same_random_numbers(model), torch.enable_grad():
                for taken, batch in enumerate(itertools.islice(batches, m), 1):  # noqa: B007
                    for repeat in range(m + 1):
                        self.sample = repeat > 0
                        # The last pass moves the generators on, so that the next batch has other dropout masks.
                        with scratch_state(model), same_random_numbers(model) if repeat < m else nullcontext():
                            backward_to(self._open_probe().anchor, loss_fn(batch), loss_scale, model)
            if taken < m:
                raise ValueError(f"a probe needs cal_var_m = {m} batches, and got {taken}")
            self.calculate()
            sgd_var, act_var, w_var = (each / loss_scale**2 for each in self.update())
        finally:
            self.reset()
            self.sample = sample
        return {
            "steps": (self._probes - 1) * self.args.cal_var_freq,
            "s": self.s,
            "act_ratio_first": self.act_ratio_sched[0],
            "act_ratio_last": self.act_ratio_sched[-1],
            "w_ratio[0]": self.w_ratio_list[0],
            "sgd_var": sgd_var,
            "act_var": act_var,
            "w_var": w_var,
            "flops_ratio_tmp": self._flops_ratio(),
            "flops_ratio": self._flops_ratio_sum / self._probes,
        }

    def calculate(self) -> None:
        """Work out each layer's variances from the passes run since `cal_var` was set."""
        self._applied_model()
        self._variances = self._mean_over_ranks(self._open_probe().variances(len(self._layers)))

    def update(self) -> tuple[float, float, float]:
        """Move `s` and the ratios by what `calculate` found. Returns `sgd_var`, `act_var` and `w_var`."""
        if self._variances is None:
            raise RuntimeError("call calculate() before update()")
        variances, self._variances = self._variances, None
        sgd_var, act_var, w_var = variances[:3].sum(dim=1).tolist()
        if variances.isfinite().all():
            self.s = ratios.next_s(self.args, self.s, sgd_var, act_var)
            sums, counts = self._mean_over_ranks(self._open_probe().shares(len(self._blocks), self.s)).tolist()
            shares = [total / count if count else None for total, count in zip(sums, counts, strict=True)]
            self.act_ratio_sched = ratios.next_act_ratios(self.args, self.act_ratio_sched, shares)
            self.w_ratio_list = [
                ratios.next_row_ratio(self.args, ratio, between, rows) if measured else ratio
                for ratio, (between, _, rows, measured) in zip(self.w_ratio_list, variances.T.tolist(), strict=True)
            ]
        else:
            warn("a VCAS probe met gradients that are not finite; the ratios stay as they are until the next one")
        self._probes += 1
        self._flops_ratio_sum += self._flops_ratio()
        self._splits_by_sample.clear()
        self.fixed = False
        return sgd_var, act_var, w_var

    def reset(self) -> None:
        """End a probe: forget what it measured, and sample again. The ratios stay."""
        self.cal_var, self.sample = False, True
        self._probe = self._variances = None

    def remove(self) -> None:
        """Leave the model as it was."""
        stand_ins = self._blocks + self._layers
        if any(vars(each.module).get("forward") is not each for each in stand_ins):
            raise RuntimeError("something has wrapped a block's or layer's `forward` since VCAS did; remove that first")
        for each in stand_ins:
            del each.module.forward
            if each.previous is not None:
                each.module.forward = each.previous
        for hook in self._hooks:
            hook.remove()
        self._model, self._blocks, self._layers, self._hooks = None, [], [], []

    def state_dict(self) -> dict[str, Any]:
        """Plain data, which loads with `weights_only=True`. `args` are not part of it."""
        return {
            "algorithm": "vcas",
            "format_version": FORMAT_VERSION,
            "s": float(self.s),
            "act_ratio_sched": list(map(float, self.act_ratio_sched)),
            "w_ratio_list": list(map(float, self.w_ratio_list)),
            "fixed": bool(self.fixed),
            "probes": self._probes,
            "flops_ratio_sum": self._flops_ratio_sum,
            "seed": self._seed,
            "generator": self.generator.get_state(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._applied_model()
        state = checked_state(state_dict, self.state_dict(), len(self._blocks), len(self._layers))
        self.s, self.act_ratio_sched, self.w_ratio_list = state["s"], state["act_ratio_sched"], state["w_ratio_list"]
        self.fixed, self._probes, self._flops_ratio_sum = state["fixed"], state["probes"], state["flops_ratio_sum"]
        self._seed, self._sampler.generator = state["seed"], state["generator"]

    def _restart(self) -> None:
        self.s, self.fixed, self._probes, self._flops_ratio_sum = 1.0, False, 0, 0.0
        self._sampler = Sampler(self._backend, seeded_generator("vcas", self._seed))
        self.reset()

    def _attach(self, model: nn.Module, blocks: list[Any], layers: list[Any], layers_of_blocks: list[range]) -> None:
        self._model, self._blocks, self._layers, self._layers_of_blocks = model, blocks, layers, layers_of_blocks
        self.act_ratio_sched, self.w_ratio_list = [1.0] * len(blocks), [1.0] * len(layers)
        self._splits_by_sample.clear()
        self._restart()
        for each in blocks + layers:
            each.module.forward = each

    def _applied_model(self) -> nn.Module:
        if self._model is None:
            raise RuntimeError("the scheme is not applied to a model: use altopt.vcas.apply or VcasModelProcessor")
        return self._model

    def _plan(self, block: int) -> Plan:
        probe = self._open_probe() if self.cal_var else None
        sampler = probe.sampler if probe else self._sampler
        if not self.sample:
            return Plan(sampler, probe=probe)
        keep, above, *_ = *self.act_ratio_sched[block : block + 2], 1.0
        if not 0 < keep <= 1:
            raise ValueError(f"act_ratio_sched[{block}] must be in (0, 1], not {keep!r}")
        return Plan(sampler, keep, keep != above, tuple(self.w_ratio_list), probe)

    def _open_probe(self) -> Probe:
        if self._probe is None:
            sampler = Sampler(self._backend, seeded_generator("probe", self._seed, self._probes))
            self._probe = Probe(sampler, self.args.param_sample_ratio)
        return self._probe

    def _flops_ratio(self) -> float:
        trained = [layer.module.weight.requires_grad for layer in self._layers]
        rows = [[self.w_ratio_list[layer] for layer in block if trained[layer]] for block in self._layers_of_blocks]
        return ratios.flops_ratio(self.args, self.act_ratio_sched, rows)

    def _mean_over_ranks(self, table: Tensor) -> Tensor:
        if not (dist.is_available() and dist.is_initialized()):
            return table
        total = table.to(next(self._applied_model().parameters()).device)
        dist.all_reduce(total, group=self.process_group)
        return total.cpu() / dist.get_world_size(self.process_group)
