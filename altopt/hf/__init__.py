"""altopt in the Hugging Face `Trainer`."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("altopt.hf needs transformers: pip install 'altopt[hf]'", name="transformers")

# First, and alone: under `altopt run` its import goes on to import this package's modules.
import transformers.trainer  # noqa: F401

from altopt.hf.callbacks import LowRankBackward, StepInBackward
from altopt.hf.checkpoints import convert_checkpoint
from altopt.hf.optimizers import optimizer
from altopt.hf.swap import attach, install
from altopt.models.saved_weights import mend_the_trainer

__all__ = ["LowRankBackward", "StepInBackward", "attach", "convert_checkpoint", "install", "optimizer"]

mend_the_trainer()  # Some ways in first see the Trainer when it has loaded a checkpoint's weights already.
