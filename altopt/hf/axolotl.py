"""An Axolotl plugin: `plugins: [altopt.hf.axolotl.Plugin]`. Each of its workers loads that from the YAML file."""

import logging
from typing import Any

from axolotl.integrations.base import BasePlugin  # type: ignore[import-not-found]
from axolotl.utils.logging import get_logger  # type: ignore[import-not-found]
from axolotl.utils.schemas.training import HyperparametersConfig  # type: ignore[import-not-found]
from transformers import Trainer

from altopt.hf.choice import TRAINER_NAMES, name_in
from altopt.hf.optim_args import as_text, with_options
from altopt.hf.swap import attach, install

_PLAIN_ADAMW = (None, "adamw_torch", "adamw_torch_fused")
_Q_GALORE = {f"qgalore_{key}": key for key in ("rank", "update_proj_gap", "scale", "proj_type")}


class Plugin(BasePlugin):
    """The names for GaLore and 8-bit AdamW build altopt's optimizers. With plain AdamW, it trains as `prepare` does."""

    def register(self, cfg: dict[str, Any]) -> None:
        """Axolotl calls this with the file's own settings, before it checks them or fills in defaults."""
        if cfg.get("optimizer") == "q_galore_adamw8bit":
            _rewrite_q_galore(cfg)
        if (name := cfg.get("optimizer")) not in (*_PLAIN_ADAMW, *TRAINER_NAMES):
            raise ValueError(
                f"altopt's plugin would ignore optimizer: {name}; delete that line, and choose with "
                f"optim_args: {{method: ...}}, or set it to one of {', '.join(TRAINER_NAMES)}"
            )
        if cfg.get("relora") or cfg.get("relora_steps"):
            raise ValueError("ReLoRA prunes AdamW's moments, which altopt stores in other forms; delete relora")

    def post_trainer_create(self, cfg: dict[str, Any], trainer: Trainer) -> None:
        if not install().options and name_in(trainer.args) not in TRAINER_NAMES:  # `altopt run` may have chosen.
            attach(trainer)
        if not (log := logging.getLogger("altopt")).handlers:
            log.addHandler(_ToAxolotl())
            log.filters.clear()
            log.setLevel(logging.INFO)
            log.propagate = False


class _ToAxolotl(logging.Handler):
    """Axolotl shows only its own loggers' lines, and the user should see what was built."""

    def emit(self, record: logging.LogRecord) -> None:
        get_logger("axolotl.altopt").log(record.levelno, "altopt: %s", record.getMessage())


def _rewrite_q_galore(cfg: dict[str, Any]) -> None:
    """It is 8-bit GaLore with quantized bases and an adaptive gap, and altopt has the former alone."""
    if unread := [key for key in cfg if key.startswith("qgalore_") and key not in _Q_GALORE]:
        raise ValueError(f"altopt neither quantizes a basis nor adapts its gap that way; delete {', '.join(unread)}")
    given = {ours: cfg.pop(key) for key, ours in _Q_GALORE.items() if key in cfg}
    defaults = {ours: HyperparametersConfig.model_fields[key].default for key, ours in _Q_GALORE.items()}
    text = as_text(others) if isinstance(others := cfg.get("optim_args"), dict) else others
    cfg["optimizer"], cfg["optim_args"] = "galore_adamw_8bit", with_options(text, given, defaults)
