"""Making the Hugging Face Trainer load the weights that it saved.

It saves with `save_pretrained`, which gives many models' weights the names and shapes of older releases: fused experts
are saved one by one, for instance. It loads with `load_state_dict(strict=False)`, which skips every such weight.
"""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from altopt._compat import LOAD_BEST_MODEL, LOAD_CHECKPOINT, trainer_and_its_checkpoint, weights_as_loaded
from altopt.models.kinds import is_pretrained_model, unwrapped_model

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@functools.cache
def mend_the_trainer() -> None:
    """From now on, every Trainer resumes, and loads its best model, as `from_pretrained` would read the weights."""
    trainer_class = sys.modules["transformers.trainer"].Trainer

    def mend(method: str, folder_of: Callable[..., str]) -> None:
        theirs = getattr(trainer_class, method)

        @functools.wraps(theirs)
        def load(trainer: Any, *arguments: Any, **keywords: Any) -> None:
            if not _load_if_converted(trainer, folder_of(trainer, *arguments, **keywords)):
                theirs(trainer, *arguments, **keywords)

        setattr(trainer_class, method, load)

    mend(LOAD_CHECKPOINT, lambda trainer, resume_from_checkpoint, model=None: resume_from_checkpoint)
    mend(LOAD_BEST_MODEL, lambda trainer: trainer.state.best_model_checkpoint)


def mend_a_running_trainer() -> None:
    """For a Trainer that was handed an optimizer, and has loaded its weights before altopt could know of it.

    An optimizer calls this when it loads a state, which Accelerate has it do at the start of every run.
    """
    if not mend_the_trainer.cache_info().currsize and (running := trainer_and_its_checkpoint()):
        trainer, checkpoint = running
        mend_the_trainer()
        if checkpoint:
            _load_if_converted(trainer, checkpoint)


def _load_if_converted(trainer: Any, folder: str) -> bool:
    """False, with nothing done, if the Trainer's own loading is right. FSDP and DeepSpeed have files of their own."""
    model = unwrapped_model(trainer.model)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or not is_pretrained_model(model):
        return False
    saved = _mapped_weights(Path(folder))
    stand_ins = {name: tensor.to("meta") for name, tensor in saved.items()}
    loaded = {name: tensor for part in weights_as_loaded(model, stand_ins) for name, tensor in part.items()}
    _check_that_none_is_lost(model, set(loaded), folder)
    if all(tensor is stand_ins.get(name) for name, tensor in loaded.items()):
        return False
    for part in weights_as_loaded(model, saved):
        model.load_state_dict(part, strict=False)
    return True


def _mapped_weights(folder: Path) -> dict[str, Tensor]:
    """The files are only mapped, so this takes no memory. An adapter's checkpoint has none of them."""
    from safetensors.torch import load_file

    files = {_WEIGHTS} if (folder / _WEIGHTS).exists() else set()
    if not files and (folder / _INDEX).exists():
        files = set(json.loads((folder / _INDEX).read_text("utf-8"))["weight_map"].values())
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def _check_that_none_is_lost(model: nn.Module, loaded: set[str], folder: str) -> None:
    """A file may hold more than the model or less, as the Trainer allows. Both at once mean that a name is unknown."""
    strays = sorted(loaded - model.state_dict(keep_vars=True).keys())
    filled = {param for name, param in model.named_parameters(remove_duplicate=False) if name in loaded}
    unfilled = [name for name, param in model.named_parameters() if param.requires_grad and param not in filled]
    if strays and unfilled:
        raise ValueError(
            f"the checkpoint {folder} lacks {unfilled[0]!r}, and the model has no place for its {strays[0]!r}, so the "
            "Trainer would go on with other weights than were saved; build the model as the saving run did"
        )
