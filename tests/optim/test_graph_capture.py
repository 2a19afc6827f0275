import contextlib
from unittest import mock

import pytest
import torch

import altopt
from tests.local.models import METHODS, counting, make, nano
from tests.optim.cases import each_optimizer
from tests.training import assert_identical, give_gradients, params_of, snapshot, train
from tests.variants import HAS_GPU, HAS_REAL_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"


@contextlib.contextmanager
def refused_in_capture():
    """A real capture on a real GPU; elsewhere torch only says that one is running."""
    pretence = mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    capture = torch.cuda.graph(torch.cuda.CUDAGraph()) if HAS_REAL_GPU else pretence
    with capture, pytest.raises(RuntimeError, match="cannot step during CUDA graph capture"):
        yield


@pytest.mark.gpu
@each_optimizer
@pytest.mark.parametrize("steps", [0, 4])
def test_a_captured_step_is_refused_and_changes_nothing(build, steps):
    optimizer = build(device=DEVICE)
    train(optimizer, steps)
    give_gradients(optimizer, steps)
    before = snapshot(optimizer)
    with refused_in_capture():
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.skipif(HAS_REAL_GPU, reason="a real capture needs a backward pass that was warmed up on its stream")
def test_so_is_a_step_during_backward():
    optimizer = altopt.AdamW8bit(torch.nn.Linear(4, 4).parameters())
    before = snapshot(optimizer)
    with altopt.step_in_backward(optimizer), refused_in_capture():
        params_of(optimizer)[0].sum().backward()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("kind", METHODS)
def test_so_is_a_step_of_local_learning(kind):
    method, batch = make(kind, nano()), counting()
    with refused_in_capture():
        method.step(batch)
    assert method.steps == 0
