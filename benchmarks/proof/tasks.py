"""The three tasks, with their data. A batch has ids, labels and, if it is packed, positions."""

import functools
import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, IGNORED = 64, -100
LONGEST_ANSWER = 96
"""Advising has 205 kinds of query. A run of minutes can learn only the 21 short ones well enough to match exactly."""


class Task(NamedTuple):
    title: str
    model: Callable[..., torch.nn.Module]
    batches: Callable[[int], list]
    """A seed's training batches."""
    held_out: dict[str, list]
    """The batches of "dev" and "test", and for a pretrained model those of "shakespeare"."""
    rank: int
    rates: dict[str, float]
    """The middle of the sweep for "adamw", and for "lora"."""
    bf16: bool
    """Whether the products run under bf16 autocast. The weights are fp32 either way."""
    is_matched_exactly: bool = False

    @property
    def fingerprint(self):
        """It changes with the data, the batches and the precision, so that no stored run is taken for another."""
        batches = [*self.batches(0), *(batch for part in self.held_out.values() for batch in part)]
        listed = [self.rank, self.bf16, [[each.tolist() for each in batch] for batch in batches]]
        return hashlib.sha256(json.dumps(listed).encode()).hexdigest()[:12]


@functools.cache
def _tokenizer():
    return AutoTokenizer.from_pretrained(PRETRAINED)


def _ids(text):
    return _tokenizer()(text, verbose=False)["input_ids"]


def _read(path):
    return path.read_text(encoding="utf-8-sig")


def _pretrained(**loading):
    """On rows this short, a CPU's eager attention is faster in bf16 than torch's fused one."""
    options = {"dtype": torch.float32, "use_cache": False, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(PRETRAINED, **options, **loading)


def _random_windows(tokens, steps, size, seed):
    starts = torch.randint(len(tokens) - LENGTH, (steps, size, 1), generator=torch.Generator().manual_seed(seed))
    return [(ids, ids) for ids in tokens[starts + torch.arange(LENGTH)]]


def _even_windows(tokens, count):
    starts = torch.linspace(0, len(tokens) - LENGTH, count).long()[:, None]
    return [(ids, ids) for ids in tokens[starts + torch.arange(LENGTH)].split(8)]


def _shakespeare(data):
    text = _read(data / "tinyshakespeare.txt")
    return {"shakespeare": _even_windows(torch.tensor(_ids(text[len(text) * 9 // 10 :])), 32)}


def sagas(data):
    train, dev, test = (torch.tensor(_ids(_read(data / "sagas" / f"{part}.txt"))) for part in ("train", "dev", "test"))
    held_out = {"dev": _even_windows(dev, 96), "test": _even_windows(test, 96)} | _shakespeare(data)
    batches, rates = functools.partial(_random_windows, train, 120, 4), {"adamw": 3e-4, "lora": 2.4e-3}
    return Task("Sagas", _pretrained, batches, held_out, 64, rates, bf16=True)


def _dialogues(path):
    """Each is its question's ids and its answer's, in the model's chat format without a system message."""
    pairs = ([each["content"] for each in json.loads(line)["messages"]] for line in _read(path).splitlines())
    return [
        (_ids(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"), _ids(f"{answer}<|im_end|>"))
        for question, answer in pairs
        if len(_ids(answer)) <= LONGEST_ANSWER
    ]


def _padded(dialogues):
    """Padding comes last, where no real token attends to it. Only the answers are labelled."""
    length = -(-max(len(question + answer) for question, answer in dialogues) // 16) * 16
    ids, labels = torch.zeros(len(dialogues), length, dtype=torch.long), torch.full((len(dialogues), length), IGNORED)
    for row, (question, answer) in enumerate(dialogues):
        ids[row, : len(question + answer)] = torch.tensor(question + answer)
        labels[row, len(question) : len(question + answer)] = torch.tensor(answer)
    return ids, labels


def _packed(dialogues):
    """One row. The positions start anew in each dialogue, from which transformers keeps them apart."""
    dialogues = [*dialogues, ([0] * (-sum(len(question + answer) for question, answer in dialogues) % 32), [])]
    parts = [
        (asked + answer, [IGNORED] * len(asked) + answer, range(len(asked + answer))) for asked, answer in dialogues
    ]
    return tuple(torch.tensor([[each for part in column for each in part]]) for column in zip(*parts, strict=True))


def _random_dialogues(dialogues, steps, size, seed):
    generator, epochs = torch.Generator().manual_seed(seed), -(-steps * size // len(dialogues))
    order = torch.cat([torch.randperm(len(dialogues), generator=generator) for _ in range(epochs)])
    return [_packed([dialogues[at] for at in batch]) for batch in order[: steps * size].view(steps, size)]


def advising(data):
    train, dev, test = (_dialogues(data / "advising" / f"{part}.jsonl") for part in ("train", "dev", "test"))
    held_out = {}
    for name, part in {"dev": dev, "test": test}.items():
        part.sort(key=lambda dialogue: len(dialogue[0] + dialogue[1]))
        held_out[name] = [_padded(part[first : first + 4]) for first in range(0, len(part), 4)]
    batches, rates = functools.partial(_random_dialogues, train, 80, 4), {"adamw": 3e-4, "lora": 2.4e-3}
    held_out |= _shakespeare(data)
    return Task("Advising", _pretrained, batches, held_out, 64, rates, bf16=True, is_matched_exactly=True)


def from_scratch(data):
    text = _read(data / "tinyshakespeare.txt")
    characters, tokens = torch.tensor([ord(character) for character in text]).unique(return_inverse=True)
    train, dev, test = tokens.tensor_split([len(tokens) * 18 // 20, len(tokens) * 19 // 20])
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(characters), max_position_embeddings=LENGTH, use_cache=False, **sizes)
    held_out = {"dev": _even_windows(dev, 512), "test": _even_windows(test, 512)}
    batches, rates = functools.partial(_random_windows, train, 500, 8), {"adamw": 4e-3, "lora": 8e-3}
    return Task("From scratch", functools.partial(LlamaForCausalLM, config), batches, held_out, 32, rates, bf16=False)


TASKS = {"sagas": sagas, "advising": advising, "scratch": from_scratch}
