"""The ratios of one model, and their adaptation to a variance budget."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from altopt._warnings import warn
from altopt.kernels.backends import check_backend_name
from altopt.optim.options import check_choice
from altopt.vcas import ratios
from altopt.vcas.adaptive import Outlook
from altopt.vcas.arguments import VcasSampleArguments
from altopt.vcas.budget import Budget, Thinning
from altopt.vcas.controller import Controller
from altopt.vcas.discovery import BlockClass
from altopt.vcas.installation import Installation
from altopt.vcas.isolation import backward_to, same_random_numbers, scratch_state
from altopt.vcas.peers import Peers
from altopt.vcas.plan import Plan
from altopt.vcas.probe import Probe
from altopt.vcas.sampler import Sampler, seeded_generator
from altopt.vcas.saved_state import FORMAT_VERSION, checked_state

_RUNS_EXACTLY = "VCAS runs %s, and blocks like it, exactly: at this size and these ratios, sampling would save no time"


class VcasSampleScheme:
    """How much of a model's backward pass is kept.

    `act_ratio_sched` has the ratio of samples for each block, from the input up, and `w_ratio_list` the ratio of token
    rows for each linear layer in them. While `sample` is false, passes are exact; while `cal_var` is true, they are
    measured. The draws come from `generator`, whose `seed` defaults to torch's. What is measured is averaged over
    `process_group` (default: all processes), so every one of them must probe.

    An `adaptive` scheme needs no probe. Its ratios are shares of what has a gradient, and a draw keeps more where the
    batch in hand needs it. With `adaptive=None` it is such a scheme until a probe or `set_ratios` takes over.

    To probe by hand, set `cal_var`. For each batch, run one pass with `sample` false, and then some with it true, under
    the same dropout masks. Then call `calculate`, `update` and `reset`. Unlike `adapt`'s, those passes add to `.grad`.
    """

    sample: bool
    cal_var: bool
    _probe: Probe | None
    _variances: Tensor | None

    def __init__(
        self,
        args: VcasSampleArguments | None = None,
        *,
        adaptive: bool | None = False,
        backend: str = "auto",
        seed: int | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if args is not None and not isinstance(args, VcasSampleArguments):
            raise TypeError(f"args must be a VcasSampleArguments, not {type(args).__name__}")
        check_backend_name(backend)
        check_choice("adaptive", adaptive, (True, False, None))
        self.args = args or VcasSampleArguments()
        self.args.check()
        self.process_group, self._peers = process_group, Peers()
        self.act_ratio_sched: list[float] = []
        self.w_ratio_list: list[float] = []
        self._seed = torch.initial_seed() if seed is None else int(seed)
        self._backend, self._thinning = backend, Thinning()
        self._is_adaptive, self._gives_way = adaptive is None or bool(adaptive), adaptive is None
        self.installation: Installation | None = None
        self._restart()

    def _restart(self) -> None:
        self._start_exact()
        self.fixed, self._has_said_so = False, False
        self._sampler = Sampler(self._backend, seeded_generator("vcas", self._seed))
        self._outlook: Outlook | None = None
        self._controller: Controller | None = None
        if self._is_adaptive and self.installation:
            self._controller = self._new_controller()
        self.reset()

    def _start_exact(self) -> None:
        self.s = 1.0
        """The share of the samples' gradient norms that the kept ones are to hold."""
        self._probes, self._flops_ratio_sum = 0, 0.0
        if self.installation:
            self.act_ratio_sched, self.w_ratio_list = ([1.0] * size for size in self.installation.sizes)

    @property
    def generator(self) -> torch.Generator:
        return self._sampler.generator

    @property
    def adaptive(self) -> bool:
        return self._is_adaptive and not (self._gives_way and self.cal_var)

    def give_way(self) -> None:
        """If the scheme is adaptive only by default, it now starts again from exact, as one that probes."""
        if self._gives_way and self._is_adaptive:
            self._is_adaptive, self._controller, self._outlook = False, None, None
            self._start_exact()

    def install(self, model: nn.Module, block_class: BlockClass | None, *, checkpoint: bool) -> None:
        """Put this scheme on a model. `VcasModelProcessor.process` calls it."""
        if self.installation is not None and self.installation.model() is not model:
            raise RuntimeError("this scheme is already applied to a model; each model needs a scheme of its own")
        self.installation = Installation(model, block_class, self, checkpoint)
        self._restart()

    def set_ratios(
        self,
        act: float | Sequence[float] | None = None,
        weight: float | Sequence[float] | None = None,
        *,
        fixed: bool = True,
    ) -> None:
        """`act` and `weight` are each one number, or one for each block or layer. `fixed` ratios do not adapt."""
        blocks, layers = self._installed().sizes
        new_act = None if act is None else ratios.checked_ratios("act", act, blocks, rising=True)
        new_weight = None if weight is None else ratios.checked_ratios("weight", weight, layers)
        self.give_way()
        self.act_ratio_sched, self.w_ratio_list = new_act or self.act_ratio_sched, new_weight or self.w_ratio_list
        self.fixed = fixed

    def adapt(
        self, loss_fn: Callable[[Any], Tensor], batches: Iterable[Any], *, loss_scale: float = 1.0
    ) -> dict[str, float]:
        """Probe the first `cal_var_m` of `batches`, move the ratios, and return the logs. Nothing else changes.

        Under fp16, pass the `GradScaler`'s scale as `loss_scale`. With `adaptive=True` the ratios are only measured.
        """
        model, m, sample = self._installed().whole(), self.args.cal_var_m, self.sample
        self.args.check()
        if not any(self._installed().trained()):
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
        return {"steps": max(0, self._probes - 1) * self.args.cal_var_freq} | self._logs(sgd_var, act_var, w_var)

    def logs(self, *, loss_scale: float = 1.0) -> dict[str, float]:
        """An adaptive scheme's logs, with the keys of `adapt` but `steps`. The variances are its own estimates."""
        if not self.adaptive:
            raise RuntimeError("only an adaptive scheme has logs between probes; use those that adapt() returns")
        return self._logs(*(each / loss_scale**2 for each in self._present_outlook().variances()))

    def calculate(self) -> None:
        """Work out each layer's variances from the passes run since `cal_var` was set."""
        self._variances = self._mean_over_ranks(self._open_probe().variances(len(self.w_ratio_list)))

    def update(self) -> tuple[float, float, float]:
        """Move `s` and the ratios by what `calculate` found. Returns `sgd_var`, `act_var` and `w_var`."""
        if self._variances is None:
            raise RuntimeError("call calculate() before update()")
        variances, self._variances = self._variances, None
        sgd_var, act_var, w_var = variances[:3].sum(dim=1).tolist()
        self.give_way()
        if self.adaptive:
            return sgd_var, act_var, w_var
        if variances.isfinite().all():
            self.s = ratios.next_s(self.args, self.s, sgd_var, act_var)
            sums, counts = self._mean_over_ranks(self._open_probe().shares(len(self.act_ratio_sched), self.s)).tolist()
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
        self._installed().findings.splits_by_sample.clear()
        self.fixed = False
        return sgd_var, act_var, w_var

    def reset(self) -> None:
        """End a probe: forget what it measured, and sample again. The ratios stay."""
        self.cal_var, self.sample = False, True
        self._probe = self._variances = None

    def remove(self) -> None:
        """Leave the model as it was."""
        if self.installation is not None:
            self.installation.remove()
        self.installation = self._outlook = None

    def state_dict(self) -> dict[str, Any]:
        """The ratios, logs, curves and generator, as plain data. `args` are not part of it."""
        state = {
            "algorithm": "vcas",
            "format_version": FORMAT_VERSION if self._controller else 1,
            "s": float(self.s),
            "act_ratio_sched": list(map(float, self.act_ratio_sched)),
            "w_ratio_list": list(map(float, self.w_ratio_list)),
            "fixed": bool(self.fixed),
            "probes": self._probes,
            "flops_ratio_sum": self._flops_ratio_sum,
            "seed": self._seed,
            "generator": self.generator.get_state(),
        }
        return state | ({"controller": self._controller.state_dict()} if self._controller else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The state of a scheme that probed makes this one such a scheme."""
        installed = self._installed()
        state = checked_state(state_dict, self.state_dict().keys() - {"controller"}, *installed.sizes)
        if "controller" in state and (self._controller or self._gives_way):
            controller = self._controller or self._new_controller()
            controller.load_state_dict(state["controller"], state["format_version"])
            self._controller, self._is_adaptive = controller, True
        elif self._controller or "controller" in state:
            kind = "probed" if self._controller else "was adaptive"
            installed.findings.log_once("VCAS resumes a run that %s: from here on, only probes move the ratios", kind)
            self._controller, self._is_adaptive = None, False
        self.s, self.act_ratio_sched, self.w_ratio_list = state["s"], state["act_ratio_sched"], state["w_ratio_list"]
        self.fixed, self._probes, self._flops_ratio_sum = state["fixed"], state["probes"], state["flops_ratio_sum"]
        self._seed, self._sampler.generator, self._outlook = state["seed"], state["generator"], None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model is plain, so a copy of its scheme applies itself to that again."""
        installed = self.installation
        recipe = installed and (installed.model(), installed.block_class, installed.checkpoints)
        return vars(self) | dict.fromkeys(("installation", "_peers", "_thinning", "_outlook")) | {"recipe": recipe}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model, block_class, checkpoint = state.pop("recipe", None) or (None, None, False)
        vars(self).update({"_gives_way": False} | state, _peers=Peers(), _thinning=Thinning(), _outlook=None)
        if self._controller:
            self._controller.report_to(self._follow_curves, self._place)
        if model is not None and vars(model):  # A model that holds its own scheme is still empty, and stays plain.
            self.installation = Installation(model, block_class, self, checkpoint)

    def controller_of_pass(self) -> Controller | None:
        """The controller, if the forward pass that is running is one that it counts."""
        counts = self._peers.share_this_pass() and self.sample and not (self.cal_var or self.fixed)
        return self._controller if counts else None

    def plan_of_block(self, block: int, tokens: int) -> Plan:
        probe, controller = self._open_probe() if self.cal_var else None, self.controller_of_pass()
        sampler, measures, busy = probe.sampler if probe else self._sampler, False, None
        if not self.sample:
            return Plan(sampler, probe=probe)
        if probe and self._controller and self._gives_way:  # The probe is that of the exact scheme that it will become.
            return Plan(sampler, row_ratios=(1.0,) * len(self.w_ratio_list), probe=probe)
        outlook = None
        if self._controller and not self.fixed:
            outlook = self._outlook if block and self._outlook else self._present_outlook()
        if outlook and not probe:
            installed, verdict = self._installed(), outlook.verdicts[block]
            is_large = tokens >= outlook.least_tokens_to_measure[block]
            measures = is_large and controller is not None and controller.measures
            if not measures and tokens < verdict.least_tokens:
                if not self._has_said_so and tokens and torch.is_grad_enabled() and (outlook.is_known or not is_large):
                    self._has_said_so = True
                    path = next(each.path for each in installed.blocks if each.index == block)
                    installed.findings.log_once(_RUNS_EXACTLY, path)
                return Plan(sampler, controller=controller)
            busy = installed.layers_of_blocks[block] if measures else verdict.busy
        keep, above, *_ = *self.act_ratio_sched[block : block + 2], 1.0
        if not 0 < keep <= 1:
            raise ValueError(f"act_ratio_sched[{block}] must be in (0, 1], not {keep!r}")
        plan = Plan(sampler, keep, keep != above, tuple(self.w_ratio_list), probe, controller, measures, busy, tokens)
        if outlook is None:
            return plan
        budget = Budget(float(self.args.act_var_tau), float(self.args.w_var_tau), keep, self._thinning)
        return plan._replace(keep=keep * outlook.live_samples, budget=budget)

    def plan_of_head(self) -> Plan | None:
        """The head is never sampled. On a CPU it skips the rows that have no label."""
        if torch.compiler.is_compiling() or self.cal_var or self.fixed or not (self.sample and self.adaptive):
            return None
        return Plan(self._sampler, busy=(0,)) if self._installed().device.type == "cpu" else None

    def _installed(self) -> Installation:
        if self.installation is None:
            raise RuntimeError("the scheme is not applied to a model: use altopt.vcas.apply or VcasModelProcessor")
        return self.installation

    def _new_controller(self) -> Controller:
        controller = Controller(*self._installed().sizes)
        controller.report_to(self._follow_curves, self._place)
        return controller

    def _place(self) -> tuple[torch.device, Callable[[Tensor], int]]:
        return self._installed().device, functools.partial(self._peers.add_up, group=self.process_group)

    def _present_outlook(self) -> Outlook:
        if self._outlook is None or self._outlook.device != self._installed().device:
            assert self._controller is not None
            self._outlook = Outlook(self._controller.table, self._installed(), self.args)
        return self._outlook

    def _follow_curves(self) -> bool:
        if self._controller is None:  # The scheme gave way between a forward pass and its backward pass.
            return False
        self._outlook = None
        outlook = self._present_outlook()
        self.s, self.w_ratio_list = outlook.held, outlook.row_ratios
        self.act_ratio_sched = [outlook.keep] * len(self.act_ratio_sched)
        self._probes += 1
        self._flops_ratio_sum += outlook.flops_ratio
        return bool(outlook.paying)

    def _logs(self, sgd_var: float, act_var: float, w_var: float) -> dict[str, float]:
        return {
            "s": self.s,
            "act_ratio_first": self.act_ratio_sched[0],
            "act_ratio_last": self.act_ratio_sched[-1],
            "w_ratio[0]": self.w_ratio_list[0],
            "sgd_var": sgd_var,
            "act_var": act_var,
            "w_var": w_var,
            "flops_ratio_tmp": self._flops_ratio(),
            "flops_ratio": self._flops_ratio_sum / self._probes if self._probes else 1.0,
        }

    def _open_probe(self) -> Probe:
        if self._probe is None:
            sampler = Sampler(self._backend, seeded_generator("probe", self._seed, self._probes))
            self._probe = Probe(sampler, self.args.param_sample_ratio)
        return self._probe

    def _flops_ratio(self) -> float:
        if self.adaptive:
            return self._present_outlook().flops_ratio
        trained, blocks = self._installed().trained(), self._installed().layers_of_blocks
        rows = [[self.w_ratio_list[layer] for layer in block if trained[layer]] for block in blocks]
        return ratios.flops_ratio(self.args, self.act_ratio_sched, rows)

    def _mean_over_ranks(self, table: Tensor) -> Tensor:
        device, add_up = self._place()
        ranks = add_up(total := table.to(device))
        return total.cpu() / ranks
