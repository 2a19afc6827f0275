"""altopt in the Hugging Face `Trainer`."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("altopt.hf needs transformers: pip install 'altopt[hf]'", name="transformers")

from altopt.hf.checkpoints import convert_checkpoint
from altopt.hf.in_backward import StepInBackward
from altopt.hf.low_rank import LowRankBackward
from altopt.hf.optimizers import optimizer

__all__ = ["LowRankBackward", "StepInBackward", "convert_checkpoint", "optimizer"]
