"""The model, batches and settings that every method is given."""

import math
from argparse import Namespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from altopt.cli.corpus import HELD_OUT_BATCHES, HELD_OUT_EVERY, Corpus
from altopt.cli.errors import UsageError, first_line, require_extra
from altopt.cli.examples import Encoder
from altopt.cli.text import read_rows
from altopt.cli.tiny_model import WIDTH, TinyModel

DTYPES = {"float32": torch.float32, "fp32": torch.float32, "bfloat16": torch.bfloat16, "bf16": torch.bfloat16}
_LONGEST = 1024


class Task(NamedTuple):
    """It holds no pretrained model, whose memory each job needs for its own copy."""

    options: Namespace
    device: torch.device
    corpus: Corpus
    source: str
    weight_count: int
    width: int
    weights: dict[str, Tensor] | None
    """The built-in model's weights; None for a pretrained one."""

    @property
    def pretrained(self) -> bool:
        return self.weights is None

    def load_model(self) -> nn.Module:
        """It is on the host."""
        dtype = DTYPES[self.options.dtype]
        if self.weights is None:
            model = _from_pretrained(self.options.model, dtype)
            model.config.use_cache = False
            if self.options.checkpointing:
                getattr(model, checkpointing_method())()
        else:
            model = TinyModel(len(self.weights["wte.weight"]), len(self.weights["wpe.weight"])).to(dtype)
            model.load_state_dict(self.weights)
            model.checkpointing = self.options.checkpointing
        return model.train()


def built_in_task(options: Namespace, device: torch.device) -> Task:
    corpus, source, vocabulary = _corpus(options, (150, 16, 32), _LONGEST, None)
    torch.manual_seed(0)
    model = TinyModel(vocabulary, corpus.rows.shape[2])
    return Task(options, device, corpus, source, sum(map(Tensor.numel, model.parameters())), WIDTH, model.state_dict())


def pretrained_task(options: Namespace, device: torch.device) -> Task:
    require_extra("transformers", "hf", "--model")
    from transformers import AutoTokenizer

    name = options.model
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = _from_pretrained(name, "auto")  # This copy only downloads and checks it.
    except Exception as error:  # Each file format and the hub have errors of their own.
        raise UsageError(f"cannot load {name!r} as a causal language model: {first_line(error)}") from error
    if options.checkpointing and not model.supports_gradient_checkpointing:
        raise UsageError(f"--checkpointing: {type(model).__name__} does not offer it")
    config, misfit = model.config.get_text_config(), f"the tokenizer of {name!r} is missing, or does not fit the model"
    if not tokenizer.encode("text", add_special_tokens=False):
        raise UsageError(misfit)
    usual = (20, 4, 64) if device.type == "cpu" else (150, 8, 128)
    corpus, source, vocabulary = _corpus(options, usual, longest_row(config, options), tokenizer)
    if vocabulary > config.vocab_size:
        raise UsageError(misfit)
    return Task(options, device, corpus, source, model.num_parameters(), config.hidden_size, None)


def longest_row(config: Any, options: Namespace) -> int:
    """The most tokens in a row by default. A `--length` beyond the model's positions is refused."""
    positions = getattr(config, "max_position_embeddings", None) or 0
    if 0 < positions < (options.length or 0):
        raise UsageError(f"--length {options.length} is more than the {positions} positions of {options.model!r}")
    return min(positions, _LONGEST) if positions > 0 else _LONGEST


def checkpointing_method() -> str:
    """The name of the method that switches checkpointing on, which changed within transformers 5."""
    from transformers import PreTrainedModel

    name = "activation_checkpointing_enable"
    return name if hasattr(PreTrainedModel, name) else "gradient_checkpointing_enable"


def _corpus(options: Namespace, usual: tuple[int, int, int], longest: int, tokenizer: Any) -> tuple[Corpus, str, int]:
    """The batches, where they came from, and the size of their vocabulary. `usual` is the steps, batch and length."""
    shape = options.steps or usual[0], options.accumulate, (batch := options.batch or usual[1])
    count = max(math.prod(shape) * HELD_OUT_EVERY // (HELD_OUT_EVERY - 1), HELD_OUT_EVERY * HELD_OUT_BATCHES * batch)
    encoder = Encoder(tokenizer, options.length or longest)
    rows, source = read_rows(options.data, options.encoding, count, encoder, options.length or min(usual[2], longest))
    if len(rows) < HELD_OUT_EVERY * batch:
        raise UsageError(
            f"too little data in {source}: it has {len(rows):,} sequences of up to {rows.shape[2]} tokens, and "
            f"batches of {batch} need at least {HELD_OUT_EVERY * batch:,}"
        )
    return Corpus.drawn(rows, shape, options.seed), source, int(rows.max()) + 1


def _from_pretrained(name: str, dtype: torch.dtype | str) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    # On a GPU, transformers would otherwise fetch kernels from the hub, and run them.
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False, use_kernels=False)
