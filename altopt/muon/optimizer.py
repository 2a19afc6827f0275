"""The public class."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from altopt.low_rank.adam import AdamDirections
from altopt.low_rank.report import ReportingOptimizer
from altopt.muon.projected import MuonDirections
from altopt.muon.rule import ADAMW_EPS, NS_COEFFICIENTS, NS_STEPS, MuonRule, OthersRule, ProjectedRule
from altopt.optim.rule import Rule
from altopt.optim.slots import Group


class Muon(ReportingOptimizer):
    """`torch.optim.Muon` for a whole model, with its momentum in 8, 4 or 32 bits.

    >>> import altopt, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
    >>> optimizer = altopt.Muon(altopt.muon_param_groups(model), lr=1e-3, state_bits=4)
    >>> model(torch.randn(8, 64)).square().mean().backward()
    >>> optimizer.step()

    Vectors, and groups with `use_muon=False`, get AdamW: in 8 bits, or in fp32 with `state_bits=32`. Such a group may
    set `betas` and `eps`. The iteration runs in `ns_dtype`: by default bf16 for bf16 weights on a device that has such
    products, and otherwise fp32. A group with a `rank` is projected as in GaLore, and takes GaLore's keys.
    """

    _algorithm = "muon"
    _other_algorithms = {"adamw": {"use_muon": False}}  # noqa: RUF012

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] = NS_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = NS_STEPS,
        adjust_lr_fn: str | None = None,
        *,
        state_bits: int = 8,
        ns_dtype: torch.dtype | str | None = None,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **torch_keywords: Any,
    ) -> None:
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"eps": eps, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "ns_dtype": ns_dtype}
        defaults |= {"adjust_lr_fn": adjust_lr_fn, "state_bits": state_bits, "stochastic_rounding": stochastic_rounding}
        defaults |= {"use_muon": True, "convolution": False, "transposed": False}
        super().__init__(params, defaults, backend, **torch_keywords)

    def _read_algorithm(self, group: Group) -> None:
        super()._read_algorithm(group)
        if not group.get("use_muon", True):
            group.setdefault("eps", ADAMW_EPS)  # The constructor's `eps` is for the iteration alone.

    def _make_rules(self) -> list[Rule]:
        others = OthersRule()
        return [ProjectedRule(MuonDirections(AdamDirections(others))), MuonRule(), others]
