"""Reading as much of `--data` as a run needs, as rows of tokens."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import torch
from torch import Tensor

from altopt.cli.corpus import NOTHING
from altopt.cli.errors import UsageError, first_line
from altopt.cli.examples import Encoder, is_json_object

_CHARACTERS, _EXAMPLES = 3_000_000, 2_000
"""Even a short run reads this much, so that runs of different lengths are scored on the same held-out rows."""
_CHARACTERS_PER_TOKEN = 5


def built_in_text() -> str:
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would leak into the held-out part.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def byte_tokens(text: str) -> Tensor:
    """The UTF-8 bytes, numbered among those that occur."""
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).unique(return_inverse=True)[1]


def read_rows(path: Path | None, codec: str | None, wanted: int, encoder: Encoder, length: int) -> tuple[Tensor, str]:
    """At least `wanted` rows if there are so many, and words for their source. Plain text is cut at `length`."""
    if path is None:
        return _text_rows(built_in_text(), length, encoder), "Python's language reference"
    with _opened(path, codec) as file:
        lines = enumerate(iter(lambda: file.readline(_CHARACTERS), ""), 1)
        filled = ((number, line) for number, line in lines if line.strip())
        if not (first := next(filled, None)):
            raise UsageError(f"{path} is empty")
        if "\0" in first[1]:
            raise UsageError(f"{path} has NUL characters: it is not text, or needs --encoding, such as utf-16")
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or is_json_object(first[1]):
            return _example_rows(itertools.chain([first], filled), path, wanted, encoder)
        text = first[1] + file.read(max(_CHARACTERS, wanted * length * _CHARACTERS_PER_TOKEN) - len(first[1]))
        part = f"the first {len(text):,} characters of " if file.read(1) else ""
    return _text_rows(text, length, encoder), f"{part}{path}"


@contextlib.contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        advice = "name its encoding, as in --encoding cp1252 or --encoding utf-16"
        raise UsageError(f"{path} is not {error.encoding} text; {advice}") from error
    except (LookupError, UnicodeError) as error:
        raise UsageError(f"--encoding: {error}") from error


def _text_rows(text: str, length: int, encoder: Encoder) -> Tensor:
    # A tokenizer holds a hundred bytes and more for each character, so it is given a piece at a time.
    pieces = (text[start : start + _CHARACTERS] for start in range(0, len(text), _CHARACTERS))
    encoded = (torch.tensor(encoder.tokens(piece)) for piece in pieces)
    tokens = byte_tokens(text) if encoder.tokenizer is None else torch.cat(list(encoded))
    return tokens[: len(tokens) // length * length].int().view(-1, 1, length).expand(-1, 2, -1)


def _example_rows(lines: Iterable[tuple[int, str]], path: Path, wanted: int, encoder: Encoder) -> tuple[Tensor, str]:
    rows, count, characters, part = [], 0, 0, ""
    for number, line in lines:
        if count >= wanted and (count >= _EXAMPLES or characters >= _CHARACTERS):
            part = "the first "
            break
        if len(line) == _CHARACTERS:
            raise UsageError(f"{path}, line {number}: it is too long; give one example on each line")
        try:
            ids, labels = encoder.example(line)
        except Exception as error:  # Chat templates and tokenizers have errors of their own.
            raise UsageError(f"{path}, line {number}: {first_line(error)}") from error
        count, characters = count + 1, characters + len(line)
        if any(label != NOTHING for label in labels[1:]):
            rows.append(torch.tensor([ids, labels], dtype=torch.int32).T)
    if not rows:
        raise UsageError(f"no answer in {path} begins within {encoder.length} tokens; raise --length")
    notes = [f"{count - len(rows):,} left out, with no answer within {encoder.length} tokens"] * (len(rows) < count)
    notes += ["turns written as 'role: content', for want of a chat template"] * encoder.lacked_a_template
    source = f"{part}{count:,} examples of {path}" + f" ({'; '.join(notes)})" * bool(notes)
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=NOTHING).mT, source
