"""altopt in Lightning: optimizers that a `LightningCLI` file can name, and callbacks for the backward pass."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from altopt import galore, muon
from altopt._compat import owner_of
from altopt.low_rank import low_rank_backward
from altopt.optim.in_backward import step_in_backward_of_a_trainer
from altopt.optim.loops import lightning_loop

__all__ = ["GaLore", "LowRankBackward", "Muon", "StepInBackward"]


def _callback_classes() -> tuple[type, ...]:
    """Lightning comes as two packages, and each takes only its own class. Those in use go first."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    found = [name for name in packages if name in sys.modules] or list(filter(importlib.util.find_spec, packages))
    if not found:
        raise ModuleNotFoundError("altopt.lightning needs Lightning: pip install lightning", name="lightning")
    return tuple(importlib.import_module(packages[name]).Callback for name in found)


_Callback: Any = object if TYPE_CHECKING else type("_Callback", _callback_classes(), {})


@contextlib.contextmanager
def _whole_model(params: Any, optimizer: str) -> Iterator[nn.Module]:
    """Thawed for the while: torch's optimizers take frozen parameters too, and train them once they thaw."""
    if (model := params if isinstance(params, nn.Module) else owner_of(params)) is None:
        raise TypeError(
            f"altopt.lightning.{optimizer} finds its layers in the model, so it takes the model or model.parameters() "
            f"itself, not a {type(params).__name__}; for groups of your own, use altopt's optimizers directly"
        )
    with contextlib.ExitStack() as refreeze:
        for param in model.parameters():
            if param.is_floating_point() and not param.requires_grad:
                refreeze.callback(param.requires_grad_().requires_grad_, False)
        yield model


class GaLore(galore.AdamW8bit):
    """`AdamW8bit` on `galore_param_groups`, with the arguments of both. `params` is the model or its `parameters()`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        rank: int = 128,
        update_proj_gap: int = 200,
        scale: float = 0.25,
        proj_type: str = "std",
        target_modules: str | list[str] | None = None,
        embeddings: str | None = None,
        residual: bool = False,
        **options: Any,
    ) -> None:
        projection = rank, update_proj_gap, scale, proj_type, target_modules
        with _whole_model(params, "GaLore") as model:
            groups = galore.galore_param_groups(model, *projection, embeddings=embeddings, residual=residual)
        super().__init__(params=groups, lr=lr, **options)


class Muon(muon.Muon):
    """`altopt.Muon` on `muon_param_groups`. `params` is the model or its `parameters()`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        target_modules: str | list[str] | None = None,
        adjust_lr_fn: str | None = "match_rms_adamw",
        **options: Any,
    ) -> None:
        with _whole_model(params, "Muon") as model:
            groups = muon.muon_param_groups(model, target_modules, adjust_lr_fn=adjust_lr_fn)
        super().__init__(params=groups, lr=lr, adjust_lr_fn=None, **options)


class _WhileTraining(_Callback):
    """It starts only with training, when the model has been sharded and a checkpoint loaded."""

    _handle: Any = None

    def on_train_end(self, *_: Any) -> None:
        if self._handle:
            self._handle.remove()
        self._handle = None

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _optimizer_of(self, trainer: Any) -> Optimizer:
        if len(trainer.optimizers) != 1:
            raise ValueError(
                f"{type(self).__name__} needs one optimizer, not {len(trainer.optimizers)}; "
                "with several, call altopt's function for each in on_train_start"
            )
        return trainer.optimizers[0]


class LowRankBackward(_WhileTraining):
    """Compute only the projected gradients. The optimizer must be one of altopt's GaLore optimizers."""

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            raise ValueError("a projected gradient cannot be clipped by value; set gradient_clip_algorithm='norm'")
        self._handle = low_rank_backward(pl_module, self._optimizer_of(trainer))


class StepInBackward(_WhileTraining):
    """Update each weight as its gradient arrives, and free that gradient. It needs no clipping, and not "16-mixed"."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not pl_module.automatic_optimization:
            raise ValueError(
                "under manual optimization only your code knows its backward passes; call step_in_backward"
            )
        if pl_module.configure_gradient_clipping.__qualname__ != "LightningModule.configure_gradient_clipping":
            raise ValueError("configure_gradient_clipping would find no gradients, since each is freed as it comes")
        self._loop = lightning_loop(trainer)
        self._handle = step_in_backward_of_a_trainer(self._optimizer_of(trainer), self._loop)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if lightning_loop(trainer) != self._loop:  # A GradientAccumulationScheduler has changed it.
            self.on_train_start(trainer, pl_module)
