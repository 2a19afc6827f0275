"""What holds for a step of either method."""

import copy
import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from altopt.optim.adamw import AdamW
from tests.local.memory import peak_saved_bytes
from tests.local.models import (
    LAYOUTS,
    both_methods,
    changed,
    counting,
    each_layout,
    each_method,
    make,
    nano,
    padded,
    weights,
)
from tests.variants import each_backend


class HostReads(TorchFunctionMode):
    """Records the calls that would wait for a GPU."""

    WAITING = frozenset(("item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__"))

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function.__name__ in self.WAITING:
            self.calls.append(function.__name__)
        return function(*args, **kwargs or {})


@each_layout
@each_method
def test_a_step_reads_from_the_device_once(kind, layout, monkeypatch):
    monkeypatch.setattr(AdamW, "step", lambda _: None)  # On a CPU, it reads its flags at once.
    method, reads = make(kind, LAYOUTS[layout]()), HostReads()
    method.step(counting())  # The first step also reads the weights, to choose its rates.
    if not layout.startswith("nano"):  # Before its blocks, a Hugging Face model's own code looks at the mask.
        method._pieces.blocks[0].register_forward_pre_hook(lambda *_: reads.calls.clear())
    for batch in (counting(), padded()):
        reads.calls.clear()
        with reads:
            loss = method.step(batch)
        assert reads.calls == ["tolist"]
        assert type(loss) is float


@pytest.mark.gpu(needs=1)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@each_method
def test_a_step_waits_for_the_gpu_once(kind):
    method = make(kind, nano().cuda())
    batch = {key: value.cuda() for key, value in padded().items()}
    method.step(batch)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            method.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1


@each_method
def test_saved_activations_do_not_grow_with_depth(kind):
    shallow, deep = (peak_saved_bytes(make(kind, nano(blocks)).step, counting()) for blocks in (3, 12))
    assert 0 < deep <= 1.25 * shallow


def test_the_measure_of_memory_sees_backpropagation_grow():
    shallow, deep = (peak_saved_bytes(make("mlp", nano(n), warmup_steps=1).step, counting()) for n in (3, 12))
    assert deep > 3 * shallow


@each_backend
@both_methods
def test_blocks_step_through_the_named_backend(kind, variant):
    model = nano(1 if kind == "forward-forward" else 2)
    expected = make(kind, copy.deepcopy(model), backend="reference")
    method = make(kind, model, backend=variant.name)
    model.to(variant.device)
    for step in range(2):
        method.step(counting(step)), expected.step(counting(step))
    assert {optimizer.backend for optimizer in method.optimizers} == {variant.name}
    # Forward-Forward's negatives come from the device's generator.
    tolerance = 0.05 if kind == "forward-forward" and variant.device.type == "cuda" else 1e-4
    assert method.metrics["task_loss"] == pytest.approx(expected.metrics["task_loss"], rel=tolerance)


@both_methods
def test_adamw_8bit_gives_the_blocks_8_bit_state(kind):
    def state_bytes(optimizer):
        method = make(kind, nano(2, width=64), optimizer=optimizer)
        method.step(counting())
        states = [state for block in method.optimizers[:2] for state in block.state.values()]
        return sum(value.nbytes for state in states for value in state.values() if torch.is_tensor(value))

    assert state_bytes("adamw_8bit") < 0.3 * state_bytes("adamw")


@each_method
def test_a_step_leaves_no_gradients_and_ignores_stale_ones(kind):
    model = nano(tied=True)
    twin = copy.deepcopy(model)
    for param in model.h.parameters():
        param.grad = torch.ones_like(param)
    random_state = torch.get_rng_state()
    with torch.no_grad():
        make(kind, model).step(counting())
    make(kind, twin).step(counting())
    assert not changed(model, weights(twin))
    assert all(param.grad is None for param in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@both_methods
def test_frozen_weights_stay_and_the_others_train(kind):
    model = nano()
    for part in (model.wte, model.wpe, model.h[0], model.h[1].attn, model.lm_head):
        part.requires_grad_(False)
    before = weights(model)
    make(kind, model).step(counting())
    assert changed(model, before) == {name for name, param in model.named_parameters() if param.requires_grad}


@both_methods
def test_a_block_that_is_used_twice_steps_once(kind):
    model = nano()
    model.h[1] = model.h[0]
    method = make(kind, model)
    method.step(counting())
    assert [len(optimizer.state) for optimizer in method.optimizers[1:3]] == [8, 8]
    assert not set(method.optimizers[0].state) & set(model.h[0].parameters())


@both_methods
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing(kind, reentrant):
    model = nano()
    for embedding in (model.wte, model.wpe):
        embedding.requires_grad_(False)
    twin = copy.deepcopy(model)
    for block in model.h:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=reentrant)
    for each in (model, twin):
        make(kind, each).step(padded())
    assert not changed(model, weights(twin))


@each_method
def test_a_bf16_model_learns(kind):
    method = make(kind, nano(2).bfloat16())
    for step in range(30):
        method.step(counting(step))
    assert method.metrics["task_loss"] < 2.6


@both_methods
def test_a_schedulers_rate_is_the_applied_rate(kind):
    method = make(kind, nano())
    for optimizer in method.optimizers:
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.0)
    before = weights(method.model)
    method.step(counting())
    assert not changed(method.model, before)
