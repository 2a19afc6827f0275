"""altopt in Lightning: `prepare`, optimizers that a `LightningCLI` file can name, and callbacks."""

import importlib
import importlib.util
import inspect
import sys
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from altopt import galore, muon, recipes
from altopt._compat import owner_of
from altopt.low_rank import low_rank_backward
from altopt.optim.in_backward import step_in_backward_of_a_trainer
from altopt.optim.loops import lightning_loop

__all__ = ["GaLore", "LowRankBackward", "Muon", "StepInBackward", "prepare"]


def _callback_classes() -> tuple[type, ...]:
    """Lightning comes as two packages, and each takes only its own class. Those in use go first."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    found = [name for name in packages if name in sys.modules] or list(filter(importlib.util.find_spec, packages))
    if not found:
        raise ModuleNotFoundError("altopt.lightning needs Lightning: pip install lightning", name="lightning")
    return tuple(importlib.import_module(packages[name]).Callback for name in found)


_Callback: Any = object if TYPE_CHECKING else type("_Callback", _callback_classes(), {})


def _model_of(params: Any, caller: str) -> nn.Module:
    if (model := params if isinstance(params, nn.Module) else owner_of(params)) is None:
        raise TypeError(
            f"altopt.lightning.{caller} finds its layers in the model, so it takes the model or model.parameters() "
            f"itself, not a {type(params).__name__}; for groups of your own, use altopt's optimizers directly"
        )
    return model


def prepare(params: Any, lr: float, **options: Any) -> Optimizer:
    """`altopt.prepare` for `configure_optimizers`, which runs again for each fit.

    `params` is the model or its `parameters()`. An option that is None has its default, since a `LightningCLI` passes
    None for each that its file leaves out.
    """
    model, options = _model_of(params, "prepare"), {key: value for key, value in options.items() if value is not None}
    return recipes.prepare(recipes.switched_off(model), lr, **options)


def _listing_every_option(signature: inspect.Signature) -> inspect.Signature:
    """A `LightningCLI` takes only the arguments that it finds in a signature."""
    own = (key for recipe in recipes.METHODS.values() for key in (*recipe.group_options, *recipe.options))
    keys = dict.fromkeys(["method", *recipes.ADAMW_SETTINGS, *recipes.SWITCHES, *recipes.NARROW_OPTIONS, *own])
    options = [Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=Any) for key in keys if key != "lr"]
    return signature.replace(parameters=[*list(signature.parameters.values())[:2], *options])


vars(prepare)["__signature__"] = _listing_every_option(inspect.signature(prepare))


def _groups(method: str, params: Any, caller: str, **options: Any) -> list[dict[str, Any]]:
    """They have the frozen parameters too, which then train once they thaw, as under torch's optimizers."""
    with recipes.thawed(model := _model_of(params, caller)):
        return recipes.METHODS[method].groups(model, **options)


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
        keys = {"rank": rank, "update_proj_gap": update_proj_gap, "scale": scale, "proj_type": proj_type}
        keys |= {"target_modules": target_modules, "embeddings": embeddings, "residual": residual}
        groups = _groups("galore_adamw_8bit", params, "GaLore", **keys)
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
        groups = _groups("muon", params, "Muon", target_modules=target_modules, adjust_lr_fn=adjust_lr_fn)
        super().__init__(params=groups, lr=lr, adjust_lr_fn=None, **options)


class _WhileTraining(_Callback):
    """It starts only with training, when the model has been sharded and a checkpoint loaded."""

    _handle: Any = None

    def on_train_end(self, *_: Any) -> None:
        if self._handle:
            self._handle.abandon()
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
