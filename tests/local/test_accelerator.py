import contextlib
import copy
from functools import partial

import pytest
import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import run_ranks
from tests.local.models import (
    METHODS,
    assert_same_state,
    both_methods,
    changed,
    counting,
    each_method,
    gradients_at_steps,
    hugging_face,
    make,
    nano,
    weights,
)


@contextlib.contextmanager
def accelerator_with(**options):
    try:
        yield Accelerator(cpu=True, **options)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


@contextlib.contextmanager
def fp16_accelerator(**scaling):
    """Accelerate offers fp16 on GPUs alone; this is what it sets up there."""
    with accelerator_with() as accelerator:
        accelerator.scaler = torch.amp.GradScaler("cpu", **scaling)
        accelerator.autocast = partial(torch.autocast, "cpu", torch.float16)
        yield accelerator


@each_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_runs_the_blocks_in_it_and_gives_nearly_the_same_gradients(kind, dtype):
    model, dtypes = nano(), set()
    full, mixed = (make(kind, each, max_grad_norm=None) for each in (copy.deepcopy(model), model))
    for layer in (model.h[1].mlp.c_fc, model.lm_head):
        layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    expected, actual = gradients_at_steps(full), gradients_at_steps(mixed)
    full.step(counting())
    precision = (
        fp16_accelerator(init_scale=256.0) if dtype == torch.float16 else accelerator_with(mixed_precision="bf16")
    )
    with precision as accelerator:
        mixed.set_accelerator(accelerator)
        mixed.step(counting())
    assert dtypes == {dtype}
    for name, (grad,) in expected.items():
        assert (actual[name][0] - grad).norm() <= 0.05 * grad.norm(), name
    torch.testing.assert_close(mixed.state_dict()["tensors"].get("target_norms"), norms_of(full), rtol=0.02, atol=0)


def norms_of(method):
    return method.state_dict()["tensors"].get("target_norms")


@each_method
def test_an_fp16_overflow_skips_its_stage_and_lowers_the_loss_scale(kind):
    method = make(kind, nano(), weight_decay=0)
    before = weights(method.model)
    with fp16_accelerator(init_scale=2.0**40, backoff_factor=2.0**-32, growth_interval=2) as accelerator:
        method.set_accelerator(accelerator)
        method.step(counting())
        # The head applies the loss scale in fp32, so its own gradients do not overflow.
        assert changed(method.model, before) == {"lm_head.weight", "ln_f.weight", "ln_f.bias"}
        assert all(param.isfinite().all() for param in method.model.parameters())
        assert method.state_dict()["loss_scale"] == (256.0, 0)
        for _ in range(3):
            method.step(counting())
        assert "h.0.mlp.c_fc.weight" in changed(method.model, before)
        state = method.state_dict()
        assert state["loss_scale"] == (512.0, 1)
        resumed = make(kind, nano())
        resumed.load_state_dict(state)
        resumed.set_accelerator(accelerator)
        assert_same_state(resumed.state_dict(), state)


def test_a_hugging_face_model_may_have_been_prepared():
    with accelerator_with(mixed_precision="bf16") as accelerator:
        method = make("head", accelerator.prepare(hugging_face("llama")))
        method.set_accelerator(accelerator)
        assert method.step(counting()) > method.step(counting())


@each_method
def test_weights_in_fp16_train_under_the_scaler(kind):
    method = make(kind, nano().half())
    with fp16_accelerator(init_scale=64.0) as accelerator:
        method.set_accelerator(accelerator)
        losses = [(method.step(counting()), method.metrics["task_loss"])[1] for _ in range(8)]
    assert losses[-1] < losses[0] - 0.3


@both_methods
def test_what_cannot_work_is_refused_with_the_reason(kind):
    method = make(kind, nano())
    with pytest.raises(TypeError, match=r"accelerate\.Accelerator, not str"):
        method.set_accelerator("cuda")
    with accelerator_with(gradient_accumulation_steps=2) as accelerator:
        with pytest.raises(ValueError, match="gradient_accumulation_steps must be 1"):
            method.set_accelerator(accelerator)
        accelerator.state.distributed_type = DistributedType.FSDP
        with pytest.raises(ValueError, match="cannot run under FSDP"):
            method.set_accelerator(accelerator)


def train_replicas():
    results = {}
    with accelerator_with(mixed_precision="bf16") as accelerator:
        rank = accelerator.process_index
        for kind in METHODS:
            torch.manual_seed(rank)
            model = nano(tied=True)
            method = make(kind, accelerator.prepare(model) if kind == "head" else model, seed=rank)
            method.set_accelerator(accelerator)
            ids = [counting(2 * step + rank)["input_ids"] for step in range(4)]
            # In one step, one process has no labels.
            losses = [
                method.step({"input_ids": ids[step]}, ids[step] * 0 - 100 if (step, rank) == (2, 1) else None)
                for step in range(4)
            ]
            results[kind] = (losses, weights(model), method.state_dict())
    return results


def test_two_replicas_that_start_apart_and_see_different_data_stay_equal():
    first, second = run_ranks(2, train_replicas)
    for kind in METHODS:
        assert first[kind][0] != second[kind][0]
        assert_same_state(first[kind][1:], second[kind][1:])


def model_gradients(batch, accelerator=None):
    torch.manual_seed(0)
    method = make("head", nano(), max_grad_norm=None)
    method.set_accelerator(accelerator)
    seen = gradients_at_steps(method)
    method.step(batch)
    return {name: seen[name] for name, _ in method.model.named_parameters()}


def gradients_from_half_a_batch():
    with accelerator_with() as accelerator:
        return model_gradients({"input_ids": counting()["input_ids"].chunk(2)[accelerator.process_index]}, accelerator)


def test_two_replicas_step_on_the_gradient_of_the_whole_batch():
    for halves in run_ranks(2, gradients_from_half_a_batch):
        torch.testing.assert_close(halves, model_gradients(counting()))


def train_under_ddp_alone():
    rank, results = torch.distributed.get_rank(), {}
    for kind in METHODS:
        method = make(kind, DistributedDataParallel(nano(tied=True)), seed=rank)
        for step in range(3):
            method.step(counting(2 * step + rank))
        results[kind] = weights(method.model), method.state_dict()
    with pytest.raises(ValueError, match=r"cannot run under DDP's join\(\)"), method.model.join():
        method.step(counting())
    return results


def test_replicas_under_ddp_stay_equal_without_an_accelerator_and_join_is_refused():
    assert_same_state(*run_ranks(2, train_under_ddp_alone))
