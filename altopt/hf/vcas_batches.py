"""Batches for VCAS's probes, read without moving the training data on."""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from altopt._warnings import warn
from altopt.vcas.sampler import seeded_generator

_CANNOT_COPY = (TypeError, RuntimeError, pickle.PickleError)


class ProbeBatches:
    """A probe's batches depend on its number and the rank alone, so a resumed run reads the same ones."""

    def __init__(
        self, dataset: Any, collator: Callable[..., Any], batch_size: int, args: Any, model: nn.Module, shared: bool
    ) -> None:
        """`shared` says that training reads `dataset` too. `args` are the `TrainingArguments`."""
        self.streams = isinstance(dataset, IterableDataset)
        self.dataset, self.collator = dataset, collator
        self.batch_size, self.rank, self.ranks = batch_size, args.process_index, args.world_size
        self.seed = args.seed if args.data_seed is None else args.data_seed
        self._stream: Iterator[Any] | None = None
        self._position = 0
        self._groups: tuple[torch.Tensor, ...] = ()
        try:
            self.collator = _copy_around(model, collator)  # One that masks tokens may have a generator of its own.
        except _CANNOT_COPY as error:
            warn(f"the data collator cannot be copied ({error}), so VCAS's probes share any state that it has")
        if self.streams and shared:
            try:
                self.dataset = _copy_around(model, dataset)
            except _CANNOT_COPY as error:
                raise ValueError(
                    f"train_dataset is a stream that cannot be copied ({error}), so probes would use up its training "
                    "data; pass a second stream as probe_dataset"
                ) from error

    def follow(self, sampler: Any) -> None:
        """Use batches as `sampler` forms them: rows of padding are free to drop, so probes must have no more."""
        sampler.generator = seeded_generator("order", self.seed)
        self._groups = torch.tensor(list(sampler)).split(self.batch_size)

    def take(self, probe: int, count: int) -> Iterator[Any]:
        """The batches come lazily, so that random transforms run inside the probe, which restores the generators."""
        if not self.streams:
            generator = seeded_generator("batches", self.seed, probe, self.rank)
            if self._groups:
                batches = [self._groups[each].tolist() for each in _distinct(len(self._groups), count, generator)]
            else:
                examples = _distinct(len(self.dataset), count * self.batch_size, generator)
                batches = torch.tensor(examples).view(count, -1).tolist()
            yield from DataLoader(self.dataset, batch_sampler=batches, collate_fn=self.collator)
            return
        for index in range(count):
            wanted = (probe * count + index) * self.ranks + self.rank
            if self._stream is None or wanted < self._position:
                self._stream, self._position = self._endless(), 0
            examples = next(itertools.islice(self._stream, wanted - self._position, None))
            self._position = wanted + 1
            yield self.collator(examples)

    def _endless(self) -> Iterator[Any]:
        while True:
            empty = True
            # Without a generator, starting over would move the global one, and with it the probe's dropout masks.
            for examples in DataLoader(self.dataset, self.batch_size, collate_fn=list, generator=torch.Generator()):
                empty = False
                yield examples
            if empty:
                raise ValueError("the stream that VCAS's probes read is empty, or cannot be read a second time")


def _copy_around(model: nn.Module, original: Any) -> Any:
    """A deep copy that shares the model, which a sequence-to-sequence collator holds."""
    return copy.deepcopy(original, {id(each): each for each in (*model.modules(), *model.parameters())})


def _distinct(size: int, count: int, generator: torch.Generator) -> list[int]:
    """Random indices, which repeat only if `count` exceeds `size`."""
    return list(RandomSampler(range(size), num_samples=count, generator=generator))
