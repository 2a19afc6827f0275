"""The model and text that every method is given."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import nn

from altopt.cli.errors import UsageError, first_line, require_extra
from altopt.cli.text import Corpus, byte_tokens
from altopt.cli.tiny_model import TinyModel


@dataclass(frozen=True)
class Task:
    model: nn.Module
    """On the CPU, and never trained: each method gets a copy."""
    corpus: Corpus
    width: int
    lr: float
    steps: int
    token: str
    """What to call a token."""

    @property
    def device(self) -> torch.device:
        return self.corpus.train.device

    def fresh_model(self) -> nn.Module:
        return copy.deepcopy(self.model).to(self.device).train()

    def for_adapters(self, trained: nn.Module) -> "Task":
        """Adapters need a trained model, and something new for it to learn from the same tokens."""
        return replace(self, model=trained.cpu(), corpus=self.corpus.backwards())


def built_in_task(text: str, source: str, steps: int | None, device: torch.device) -> Task:
    tokens = byte_tokens(text)
    corpus = Corpus.split(tokens.to(device), batch_size=16, length=32, source=source)
    torch.manual_seed(0)
    model = TinyModel(int(tokens.max()) + 1)
    return Task(model, corpus, model.wte.embedding_dim, lr=4e-3, steps=steps or 150, token="byte")


def pretrained_task(name: str, text: str, source: str, steps: int | None, device: torch.device) -> Task:
    require_extra("transformers", "hf", "--model")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:  # Each file format and the hub have errors of their own.
        raise UsageError(f"cannot load {name!r} as a causal language model: {first_line(error)}") from error
    model.config.use_cache = False
    config = model.config.get_text_config()
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.long)
    if len(tokens) == 0 or tokens.max() >= config.vocab_size:
        raise UsageError(f"the tokenizer of {name!r} is missing, or does not fit the model")
    batch_size, length, default_steps = (4, 64, 20) if device.type == "cpu" else (8, 128, 150)
    length = min(length, getattr(config, "max_position_embeddings", length))
    corpus = Corpus.split(tokens.to(device), batch_size, length, source)
    return Task(model, corpus, config.hidden_size, lr=1e-4, steps=steps or default_steps, token="token")
