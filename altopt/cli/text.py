"""The text to train on, and its tokens in batches."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from altopt.cli.errors import UsageError

_HELD_OUT_EVERY = 10
_HELD_OUT_BATCHES = 8


def built_in_text() -> str:
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would leak into the held-out part.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: Path, encoding: str | None) -> str:
    """Without `encoding`, any Unicode encoding. Line ends become newlines."""
    try:
        data = path.read_bytes()
        text = data.decode(encoding or json.detect_encoding(data))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except LookupError as error:
        raise UsageError(f"--encoding: {error}") from error
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path} is not {error.encoding} text (at byte {error.start}); name its encoding, as in --encoding cp1252"
        ) from error
    except UnicodeError as error:
        raise UsageError(f"--encoding: {error}") from error
    if not text.strip():
        raise UsageError(f"{path} is empty")
    if "\0" in text:
        raise UsageError(f"{path} has NUL characters: it is not text, or needs --encoding")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def byte_tokens(text: str) -> Tensor:
    """The UTF-8 bytes, numbered among those that occur."""
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).unique(return_inverse=True)[1]


@dataclass(frozen=True)
class Corpus:
    """Sequences of one length, of which every tenth is held out."""

    train: Tensor
    held_out: Tensor
    batch_size: int

    @classmethod
    def split(cls, tokens: Tensor, batch_size: int, length: int, source: str) -> "Corpus":
        needed = _HELD_OUT_EVERY * batch_size * length
        if len(tokens) < needed:
            raise UsageError(
                f"{source} is too short: it has {len(tokens):,} tokens, and at least {needed:,} are needed"
            )
        rows = tokens[: len(tokens) // length * length].view(-1, length)
        is_held_out = torch.arange(len(rows), device=rows.device) % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1
        held_out, most = rows[is_held_out], _HELD_OUT_BATCHES * batch_size
        return cls(rows[~is_held_out], held_out[:: max(1, len(held_out) // most)][:most], batch_size)

    def backwards(self) -> "Corpus":
        return Corpus(self.train.flip(1), self.held_out.flip(1), self.batch_size)

    def to(self, device: torch.device) -> "Corpus":
        return Corpus(self.train.to(device), self.held_out.to(device), self.batch_size)

    def draw(self, generator: torch.Generator) -> Tensor:
        return self.train[torch.randint(len(self.train), (self.batch_size,), generator=generator)]
