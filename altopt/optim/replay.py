"""Repeating a step from its recording, for as long as nothing changes but gradients and `StepNumbers`."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from altopt.kernels.jobs.rules import StepNumbers
from altopt.kernels.jobs.tensors import PLAIN_TYPES
from altopt.kernels.recording import ALIGNMENT, Recorder, Recording
from altopt.optim.nonfinite import SkipWatch
from altopt.optim.slots import Slot

_FORM = (attrgetter("dtype"), attrgetter("shape"), Tensor.stride)
# Each question costs a tenth of a microsecond for each tensor. One that kept its address is still dense, on its device.
_OF_WEIGHTS = (type, Tensor.data_ptr, *_FORM)
_OF_STATE = (Tensor.data_ptr, attrgetter("nbytes"))
_OF_GRADIENTS = (type, attrgetter("layout"), Tensor.is_neg, Tensor.get_device, *_FORM)


class Step:
    """The tensors and options of one step, in columns."""

    def __init__(
        self, slots: Sequence[Slot], states: Mapping[Tensor, dict[str, Any]], partners: Sequence[Tensor], options: Any
    ) -> None:
        """`partners` are other parameters that decide what the step does; `options` is all else that does."""
        self.slots, self._options = slots, (options, [partner.requires_grad for partner in partners])
        self.params, self.grads, _, self.positions, self._places, self._low_rank = zip(*slots, strict=True)
        self.weights = [*self.params, *partners]
        self.states: list[dict[str, Any]] = list(map(states.get, self.params, itertools.repeat({})))
        self.state_tensors = [value for state in self.states for value in state.values() if type(value) is Tensor]
        self.addresses: list[int] = []

    def is_plain(self) -> bool:
        return all(type(tensor) in PLAIN_TYPES for tensor in (*self.weights, *self.grads))

    def facts(self) -> Iterator[Any]:
        """Two steps that agree in these pass the same checks and build the same jobs.

        They come one by one because some can only be asked of tensors that gave the usual answers before.
        """
        yield self.positions, self._places, self._low_rank, self._options, list(map(len, self.states))
        for tensors, asks in (
            (self.weights, _OF_WEIGHTS),
            (self.grads, _OF_GRADIENTS),
            (self.state_tensors, _OF_STATE),
        ):
            for ask in asks:
                yield list(map(ask, tensors))
        yield list(map(len, map(vars, self.weights)))  # FSDP1 and ZeRO mark the parameters that they take over.
        self.addresses = list(map(Tensor.data_ptr, self.grads))
        yield [address % ALIGNMENT if address else None for address in self.addresses]


class Replay:
    """What is known of the last step of some slots. It holds no tensor."""

    def __init__(self, step: Step) -> None:
        self._facts = list(step.facts())
        self.is_unrepeatable = False
        self._recording: Recording | None = None

    def fits(self, step: Step) -> bool:
        return all(now == then for now, then in zip(step.facts(), self._facts, strict=True))

    @property
    def is_recorded(self) -> bool:
        return self._recording is not None

    def record(self, step: Step, kinds: Sequence[Hashable], update: Callable[[], None], skips: SkipWatch) -> None:
        """Take a step that fits by `update`, and keep its launches if they are all that it does.

        Slots of one kind have the same `StepNumbers` when they are at the same step.
        """
        recorder, earlier = Recorder(), len(skips.added)
        with recorder.watching():
            update()
        flagged = skips.added[earlier:]
        recording = recorder.recording(step.grads, step.weights + step.state_tensors, [flags for flags, _ in flagged])
        if recording is not None:
            self._names = [name for _, owners in flagged for name in skips.names(owners)]
            indices = {position: index for index, position in enumerate(step.positions)}
            self._stepped = [indices[position] for position in recording.positions]
            first_of_kind: dict[Hashable, int] = {}
            self._peers = [first_of_kind.setdefault(kinds[index], index) for index in self._stepped]
        self._recording, self.is_unrepeatable = recording, recording is None

    def run(self, step: Step, numbers_for: Callable[[Slot, int], StepNumbers], skips: SkipWatch) -> None:
        """Take a step that fits."""
        assert self._recording is not None
        states = [step.states[index] for index in self._stepped]
        # Packed experts count their steps on the device.
        counts = [0 if type(count := state["step"]) is Tensor else count + 1 for state in states]
        keys = list(zip(self._peers, counts, strict=True))
        distinct = {key: choice for choice, key in enumerate(set(keys))}
        numbers = [numbers_for(step.slots[peer], count) for peer, count in distinct]
        skips.add(self._recording.run(step.addresses, numbers, list(map(distinct.__getitem__, keys))), self._names)
        for state, count in zip(states, counts, strict=True):
            if count:
                state["step"] = count
        torch.autograd.graph.increment_version([step.params[index] for index in self._stepped])
