"""A step happens whole or not at all."""

import contextlib
import itertools
import signal
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from altopt.kernels.plan import Run
from tests.memory import PeakOfNewTensors
from tests.optim.cases import each_optimizer
from tests.training import assert_identical, give_gradients, snapshot, train

pytestmark = each_optimizer


class OutOfMemoryAt(TorchDispatchMode):
    """Fails the `count`-th operation that allocates, of those before the plan runs."""

    def __init__(self, count):
        super().__init__()
        self.left = count

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = not any(each.alias_info for each in func._schema.returns)
        if is_new and torch.is_tensor(result) and not result.is_meta:
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError("injected")
        return result


@pytest.mark.parametrize("step", [0, 1, 3], ids=["first", "steady", "refresh"])
def test_a_failed_allocation_changes_nothing(build, step):
    optimizer, undisturbed, execute = build(), build(), Run.execute
    train(optimizer, step), train(undisturbed, step + 1)
    give_gradients(optimizer, step)
    before = snapshot(optimizer)

    def with_its_memory(run):
        if run.flags.numel():  # The step's own plan. A refresh runs others, which have no flags.
            failing.left = -2
        execute(run)

    for count in itertools.chain(range(12), itertools.count(12, 7)):
        with contextlib.suppress(torch.OutOfMemoryError), mock.patch.object(Run, "execute", with_its_memory):
            with OutOfMemoryAt(count) as failing:
                optimizer.step()
            break
        assert_identical(snapshot(optimizer), before)
    assert count >= 2
    assert_identical(snapshot(optimizer), snapshot(undisturbed))


@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_a_running_plan_allocates_no_more_than_it_set_aside(build, backend):
    optimizer, execute, peaks = build(backend=backend), Run.execute, []
    train(optimizer, 1)

    def watched(run):
        with PeakOfNewTensors() as peak:
            execute(run)
        peaks.append(peak.bytes)

    with mock.patch.object(Run, "execute", watched):
        train(optimizer, [1])
    (plan,) = optimizer._planned[0]._plans
    assert peaks[0] <= plan._spare_bytes


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_until_weights_and_counts_agree(build, number):
    optimizer, undisturbed, execute, seen = build(), build(), Run.execute, []
    train(optimizer, 1), train(undisturbed, 2)

    def interrupted(run):
        signal.raise_signal(number)
        execute(run)

    def save_and_stop(*_):
        seen.append(snapshot(optimizer))
        raise KeyboardInterrupt

    before = signal.signal(number, save_and_stop)
    try:
        with mock.patch.object(Run, "execute", interrupted), pytest.raises(KeyboardInterrupt):
            train(optimizer, [1])
        assert signal.getsignal(number) is save_and_stop
    finally:
        signal.signal(number, before)
    assert_identical(seen, [snapshot(undisturbed)])
