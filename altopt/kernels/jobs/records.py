"""Records: jobs as runs of 8-byte words, which C++, CUDA and Triton all read."""

import struct
from typing import NamedTuple

from altopt.kernels.jobs.rules import StepNumbers


class NumberWord(NamedTuple):
    """A word that holds one of the `StepNumbers` of the parameter at the record's position."""

    word: int
    number: int
    position_word: int


class RecordFormat:
    """From the words' names in order: `*name` is an address, `name.` a double, and any other an int64.

    Each argument is one struct. A word named as in `StepNumbers` belongs to the `position` in its own struct.
    """

    def __init__(self, *structs: str) -> None:
        self._structs = structs
        self._names: list[str] = []
        self.number_words: list[NumberWord] = []
        for text in structs:
            start, names = len(self._names), [word.strip("*.") for word in text.split()]
            self._names += names
            self.number_words += [
                NumberWord(start + at, StepNumbers._fields.index(name), start + names.index("position"))
                for at, name in enumerate(names)
                if name in StepNumbers._fields
            ]
        words = " ".join(structs).split()
        self.address_words = [at for at, word in enumerate(words) if word.startswith("*")]
        self.pack = struct.Struct("=" + "".join("d" if word.endswith(".") else "q" for word in words)).pack

    def __len__(self) -> int:
        return len(self._names)

    def __add__(self, other: "RecordFormat") -> "RecordFormat":
        return RecordFormat(*self._structs, *other._structs)

    def index(self, name: str) -> int:
        """Of the first word of that name."""
        return self._names.index(name)


ORIGIN = "position step offset"
WEIGHT_RULE = "lr. keep. stochastic"


def strided(name: str) -> str:
    """The words of a stack of matrices with any strides."""
    return f"*{name} {name}_dtype {name}_stack_stride {name}_row_stride {name}_column_stride"
