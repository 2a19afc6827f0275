"""A set of weights that steps together, as soon as its gradients exist."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from altopt._compat import multiply_each, norm_of_each
from altopt.local.config import Config
from altopt.local.runtime import Runtime
from altopt.optim.adamw import AdamW

Named = list[tuple[str, nn.Parameter]]


def divide_parameters(model: nn.Module, stages: Sequence[Sequence[nn.Module]]) -> list[Named]:
    """Each stage's parameters. One that is tied goes to the last stage that uses it, where its gradient is whole."""
    owners = {param: index for index, modules in enumerate(stages) for param in nn.ModuleList(modules).parameters()}
    divided: list[Named] = [[] for _ in stages]
    for name, param in model.named_parameters():
        if param in owners:
            divided[owners[param]].append((name, param))
    return divided


class Stage:
    def __init__(self, named: Named, lr: float | None, config: Config) -> None:
        assert lr is not None
        self._named, self.lr, self._config = named, lr, config
        self.params = [param for _, param in named]
        self.optimizer = self.new_optimizer()

    def new_optimizer(self) -> AdamW:
        config, groups = self._config, [{"params": self._named}]
        bits = 8 if config.optimizer == "adamw_8bit" else 32
        return AdamW(groups, self.lr, weight_decay=config.weight_decay, state_bits=bits, backend=config.backend)

    def become(self, other: "Stage") -> None:
        """Take on another's weights and rate, with no moments. The optimizer stays, since a scheduler may hold it."""
        self._named, self.params, self.lr = other._named, other.params, other.lr
        self.optimizer.state.clear()
        self.optimizer.param_groups[0].update(other.optimizer.param_groups[0])

    def step(self, runtime: Runtime, rate_scale: float = 1.0) -> None:
        """Average, clip, apply and free the gradients."""
        if runtime.world > 1:  # Every process must send the same tensors, whichever of them its batch reached.
            for param in self.params:
                if param.requires_grad and param.grad is None:
                    param.grad = torch.zeros_like(param)
        stepped = [param for param in self.params if param.grad is not None]
        runtime.average(self._gradients())
        group = self.optimizer.param_groups[0]
        rate = group["lr"]
        group["lr"] = rate * rate_scale
        try:
            runtime.step(self.optimizer, stepped, self._clip)
        finally:
            group["lr"] = rate
        self.clear()

    def clear(self) -> None:
        for param in self.params:
            param.grad = None

    def _gradients(self) -> list[Tensor]:
        return [param.grad for param in self.params if param.grad is not None]

    def _clip(self) -> None:
        """The norm is taken in fp32, since `clip_grad_norm_` would overflow fp16. What is not finite stays so."""
        if (most := self._config.max_grad_norm) is None or not (grads := self._gradients()):
            return
        norm = torch.linalg.vector_norm(torch.stack(norm_of_each(grads, 2, dtype=torch.float32)))
        if norm.is_cpu and norm.numpy() <= most:  # On a CPU, looking costs less than multiplying by 1.
            return
        multiply_each(grads, (most / norm).clamp_(max=1.0))
