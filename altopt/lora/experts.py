"""The gated mixture of LoRA experts: three matrix products, however many experts there are."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from altopt._compat import backward_is_running
from altopt.kernels.lora.spec import MAX_RANK
from altopt.optim.options import check_flag, check_integer, check_number

OPTIONS = ("num_experts", "rank", "top_k", "alpha", "dropout", "riemannian")


class ExpertAdapters(nn.Module):
    """`(alpha/rank)·Σₑ gₑ·Bₑ Aₑ x`, with `g` the softmax of a linear gate, cut to its top k.

    Every expert sees every token, weighted by zero where it was not chosen. At the ranks of adapters that is cheaper
    than sorting tokens, the shapes are static, and an idle expert's gradients are exactly zero.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_experts: int,
        rank: int,
        top_k: int,
        alpha: float,
        dropout: float,
        riemannian: bool,
        device: torch.device | None = None,
    ) -> None:
        check_integer("num_experts", num_experts, 1)
        check_integer("rank", rank, 1, MAX_RANK)
        check_integer("top_k", top_k, 1)
        if top_k > num_experts:
            raise ValueError(f"top_k is {top_k}, above num_experts, which is {num_experts}")
        check_number("alpha", alpha)
        check_number("dropout", dropout, below=1.0)
        check_flag("riemannian", riemannian)
        super().__init__()
        self.num_experts, self.rank, self.top_k = int(num_experts), int(rank), int(top_k)
        self.alpha, self.dropout, self.riemannian = float(alpha), float(dropout), bool(riemannian)

        def uniform(*shape: int, bound: float) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=torch.float32, device=device).uniform_(-bound, bound))

        self.lora_A = uniform(num_experts, rank, in_features, bound=1 / math.sqrt(in_features))  # As nn.Linear's.
        self.lora_B = nn.Parameter(self.lora_A.new_zeros(num_experts, out_features, rank))
        self.gate = uniform(num_experts, in_features, bound=1 / math.sqrt(in_features))
        self.usage = torch.zeros(num_experts, dtype=torch.int64, device="cpu")
        """It is not a buffer, which DDP would overwrite with the first process's."""
        self.routing: tuple[Tensor, Tensor] | None = None
        """The last forward pass's gate logits (tokens, experts) and choices (tokens, top_k)."""
        self.hooks: list[RemovableHandle] = []
        self.froze: list[str] = []
        """What `remove_moe_lora` undoes: the hook on the layer, and the names of the parameters that were frozen."""

    def options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in OPTIONS}

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.options().items())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"routing": None}  # It is part of a graph, which cannot be copied.

    def forward(self, x: Tensor) -> Tensor:
        # Tokens are the last dimension inside, so that weighting by the gates runs along whole rows.
        tokens = x.reshape(-1, x.shape[-1]).to(self.lora_A.dtype)
        gates = self._route(tokens).T.contiguous().unsqueeze(1)
        dropped = nn.functional.dropout(tokens, self.dropout, self.training)
        hidden = (self.lora_A.flatten(0, 1) @ dropped.T).unflatten(0, (self.num_experts, self.rank))
        up = (self.lora_B.mT * (self.alpha / self.rank)).flatten(0, 1).to(hidden.dtype)
        mix = _RootWeightedMix.apply if self.riemannian else _mix
        return mix(hidden, gates.to(hidden.dtype), up).view(*x.shape[:-1], up.shape[1])

    def _route(self, tokens: Tensor) -> Tensor:
        logits = nn.functional.linear(tokens, self.gate).float()
        top, chosen = logits.topk(self.top_k, sorted=False)
        # Renormalising a single gate would make it 1, whatever the logits, and the gate could never learn.
        weights = top.softmax(1) if self.top_k > 1 else logits.softmax(1).gather(1, chosen)
        if torch.compiler.is_compiling() or not backward_is_running():  # Checkpointing's second run must not count.
            self.routing = logits, chosen
            self.usage = self.usage.to(chosen.device).scatter_add(0, chosen.flatten(), chosen.new_ones(chosen.numel()))
        return torch.zeros_like(logits).scatter(1, chosen, weights)


def _mix(hidden: Tensor, gates: Tensor, up: Tensor) -> Tensor:
    """It maps (experts, rank, tokens), (experts, 1, tokens) and (experts·rank, out) to (tokens, out)."""
    return (hidden * gates).flatten(0, 1).T @ up


class _RootWeightedMix(torch.autograd.Function):
    """`_mix`, but each expert's gradient is weighted by the square root of its gate (Sun et al., 2025)."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, gates: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, gates, up)
        return _mix(hidden, gates, up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        hidden, gates, up = ctx.saved_tensors
        roots = gates.sqrt()
        by_expert = (up @ grad.T).view_as(hidden)
        up_grad = (hidden * roots).flatten(0, 1) @ grad if ctx.needs_input_grad[2] else None
        return by_expert * roots, (by_expert * hidden).sum(1, keepdim=True), up_grad
