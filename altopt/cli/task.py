"""The model, text and settings that every method is given."""

import argparse
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from altopt.cli.errors import UsageError, first_line, require_extra
from altopt.cli.text import Corpus, byte_tokens
from altopt.cli.tiny_model import WIDTH, TinyModel

DTYPES = {"float32": torch.float32, "fp32": torch.float32, "bfloat16": torch.bfloat16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Task:
    """It holds no pretrained model, whose memory each job needs for its own copy."""

    pretrained: str | None
    """The name or folder of a Hugging Face model; None for the built-in one."""
    weights: dict[str, Tensor] | None
    """Of the built-in model."""
    size: int
    """The number of weights."""
    width: int
    corpus: Corpus
    steps: int
    device: torch.device
    dtype: torch.dtype
    accumulate: int
    checkpointing: bool
    seed: int
    lr: float | None
    rank: int | None
    """Without these two, each method takes its own default."""

    def load_model(self) -> nn.Module:
        if self.weights is None:
            model = _from_pretrained(self.pretrained, self.dtype)
            model.config.use_cache = False
            if self.checkpointing:
                getattr(model, checkpointing_method())()
        else:
            model = TinyModel(len(self.weights["wte.weight"]), len(self.weights["wpe.weight"])).to(self.dtype)
            model.load_state_dict(self.weights)
            model.checkpointing = self.checkpointing
        return model.to(self.device).train()

    def for_adapters(self, trained: dict[str, Tensor]) -> "Task":
        """Adapters need a trained model, and something new for it to learn from the same tokens."""
        return replace(self, weights=trained, corpus=self.corpus.backwards())


def built_in_task(options: argparse.Namespace, text: str, source: str, device: torch.device) -> Task:
    tokens, length = byte_tokens(text), options.length or 32
    corpus = Corpus.split(tokens, options.batch or 16, length, source)
    torch.manual_seed(0)
    model = TinyModel(int(tokens.max()) + 1, length)
    return Task(
        None, model.state_dict(), _size(model), WIDTH, corpus, options.steps or 150, device, *_settings(options)
    )


def pretrained_task(options: argparse.Namespace, text: str, source: str, device: torch.device) -> Task:
    require_extra("transformers", "hf", "--model")
    from transformers import AutoTokenizer

    name = options.model
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = _from_pretrained(name, "auto")  # Only to download and check it.
    except Exception as error:  # Each file format and the hub have errors of their own.
        raise UsageError(f"cannot load {name!r} as a causal language model: {first_line(error)}") from error
    config = model.config.get_text_config()
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.long)
    if len(tokens) == 0 or tokens.max() >= config.vocab_size:
        raise UsageError(f"the tokenizer of {name!r} is missing, or does not fit the model")
    if options.checkpointing and not model.supports_gradient_checkpointing:
        raise UsageError(f"--checkpointing: {type(model).__name__} does not offer it")
    batch, length, steps = (4, 64, 20) if device.type == "cpu" else (8, 128, 150)
    longest = getattr(config, "max_position_embeddings", None) or options.length or length
    if options.length and options.length > longest:
        raise UsageError(f"--length {options.length} is more than the {longest} positions of {name!r}")
    corpus = Corpus.split(tokens, options.batch or batch, options.length or min(length, longest), source)
    steps = options.steps or steps
    return Task(name, None, _size(model), config.hidden_size, corpus, steps, device, *_settings(options))


def checkpointing_method() -> str:
    """The name of a Hugging Face model's method that switches it on, which changed within version 5."""
    from transformers import PreTrainedModel

    name = "activation_checkpointing_enable"
    return name if hasattr(PreTrainedModel, name) else "gradient_checkpointing_enable"


def _from_pretrained(name: str | None, dtype: torch.dtype | str) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)


def _size(model: nn.Module) -> int:
    return sum(param.numel() for param in model.parameters())


def _settings(options: argparse.Namespace) -> tuple[torch.dtype, int, bool, int, float | None, int | None]:
    return DTYPES[options.dtype], options.accumulate, options.checkpointing, options.seed, options.lr, options.rank
