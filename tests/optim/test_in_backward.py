"""Stepping during backward."""

import gc
import pickle
import weakref

import pytest
import torch

import altopt
from tests.networks import Network, batch, make_optimizer, movement, weights
from tests.training import assert_identical, parameters, relative_error, snapshot, through_a_file
from tests.variants import on


def run(model, optimizer, steps, parts=1, call_step=True):
    for step in steps:
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 / (1 + step)
        for part in range(parts):
            (model(batch(step, part, parts)) / parts).backward()
        if call_step:
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def ordinary(kind, steps, parts=1, **network):
    model = Network(**network)
    return run(model, make_optimizer(model, kind), range(steps), parts)


def hooked(kind, parts=1, **network):
    model = Network(**network)
    optimizer = make_optimizer(model, kind)
    return model, optimizer, altopt.step_in_backward(optimizer, accumulation_steps=parts)


@pytest.mark.parametrize("kind", ["adamw_8bit", "galore", "galore_8bit", "galore_8bit/residual", "galore/full"])
@pytest.mark.parametrize("call_step", [True, False])
def test_it_is_the_ordinary_step_with_its_schedule_and_tied_weights(kind, call_step):
    model, optimizer, _ = hooked(kind)
    assert_identical(run(model, optimizer, range(6), call_step=call_step), ordinary(kind, 6))
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("kind", "steps", "tolerance"),
    [
        ("galore", 4, 1e-3),
        ("galore/full", 4, 1e-3),
        ("galore", 7, 0.05),
        ("galore_8bit", 7, 0.05),
        ("adamw_8bit", 3, 0.05),
    ],
)
def test_four_micro_batches_make_one_step(kind, steps, tolerance, reentrant):
    model, optimizer, _ = hooked(kind, 4, reentrant=reentrant)
    moved = movement(run(model, optimizer, range(steps), 4, call_step=False))
    assert relative_error(moved, movement(ordinary(kind, steps, 4))) < tolerance
    assert {state["step"] for state in optimizer.state.values()} == {steps}


def test_passes_are_counted_when_every_gradient_arrives_inside_a_reentrant_checkpoint():
    model = Network(reentrant=True)
    model.embedding.requires_grad_(False).register_forward_hook(lambda *call: call[-1].requires_grad_())
    optimizer = make_optimizer(model, "galore")
    altopt.step_in_backward(optimizer, 3)
    run(model, optimizer, range(2), 3, call_step=False)
    assert {state["step"] for state in optimizer.state.values()} == {2}


def test_step_finishes_a_short_window():
    model, optimizer, _ = hooked("galore", 4)
    assert relative_error(movement(run(model, optimizer, range(6), 3)), movement(ordinary("galore", 6, 3))) < 1e-3


def test_a_weight_that_the_last_micro_batch_misses_is_stepped_too():
    def train(hook):
        model = Network()
        optimizer = make_optimizer(model, "galore")
        if hook:
            altopt.step_in_backward(optimizer, 2)
        for step in range(3):
            model(batch(step)).backward()
            model.blocks[0](torch.ones(1, 1, 23)).sum().backward()
            if not hook:
                optimizer.step()
                optimizer.zero_grad()
        return movement(weights(model))

    assert relative_error(train(hook=True), train(hook=False)) < 1e-3


@pytest.mark.parametrize("parts", [1, 4])
def test_it_resumes_bit_for_bit(parts):
    model, optimizer, _ = hooked("galore_8bit", parts)
    run(model, optimizer, range(3), parts)
    twin, twins_optimizer, _ = hooked("galore_8bit", parts)
    twin.load_state_dict(model.state_dict())
    twins_optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(run(twin, twins_optimizer, range(3, 6), parts), run(model, optimizer, range(3, 6), parts))


@pytest.mark.parametrize("parts", [1, 4])
def test_at_most_two_blocks_gradients_are_alive(parts):
    model = Network(width=64, hidden=128, depth=8)
    alive, peaks = [], []

    def measure(param):
        alive.append((weakref.ref(param.grad.untyped_storage()), param.grad.nbytes))
        peaks.append(sum(size for storage, size in alive if storage() is not None))

    optimizer = make_optimizer(model, "galore_8bit")
    run(model, optimizer, range(1))  # The CPU is the host too, where a window that refreshes keeps its gradients.
    for param in model.blocks.parameters():
        param.register_post_accumulate_grad_hook(measure)
    altopt.step_in_backward(optimizer, parts)
    run(model, optimizer, range(1, 3), parts)
    assert 0 < max(peaks) <= 2 * sum(param.nbytes for param in model.blocks[0].parameters())


@on("triton", "cuda")
def test_a_window_that_ends_in_a_refresh_keeps_its_gradients_on_the_host(variant):
    (weight,) = params = [torch.nn.Parameter(torch.randn(20, 12, device=variant.device))]
    optimizer = altopt.AdamW8bit([{"params": params, "rank": 4}], backend=variant.name)
    handle = altopt.step_in_backward(optimizer, 2)
    held = []
    for _ in range(4):
        weight.sin().sum().backward()
        held += [(total.grad.device.type, total.grad.shape) for total in handle._held.values()]
    assert held == [("cpu", (20, 12)), (variant.device.type, (20, 4))]
    assert optimizer.state[weight]["step"] == 2


def test_removing_ends_it():
    model, optimizer, handle = hooked("galore")
    with handle:
        after = run(model, optimizer, range(2))
    handle.remove()
    model(batch(2)).backward()
    assert_identical(weights(model), after)
    optimizer.zero_grad()
    assert_identical(run(model, optimizer, range(2, 4)), ordinary("galore", 4))


def test_removing_inside_a_window_warns():
    model, _, handle = hooked("galore", 2)
    model(batch(0)).backward()
    with pytest.warns(altopt.AltoptWarning, match="incomplete accumulation window"):
        handle.remove()


def test_hooks_never_stack_even_with_a_new_optimizer():
    model, abandoned, stale = hooked("galore")
    optimizer = make_optimizer(model, "galore")
    altopt.step_in_backward(optimizer)
    altopt.step_in_backward(optimizer)
    stale.remove()
    assert_identical(run(model, optimizer, range(3)), ordinary("galore", 3))
    assert not abandoned.state


def test_a_parameter_unfrozen_later_is_stepped():
    model = Network()
    bias = model.blocks[0].up.bias.requires_grad_(False)
    optimizer = make_optimizer(model, "adamw_8bit")
    altopt.step_in_backward(optimizer)
    bias.requires_grad_()
    run(model, optimizer, range(2), call_step=False)
    assert optimizer.state[bias]["step"] == 2


def test_it_carries_on_after_a_backward_pass_that_raised():
    model, optimizer, _ = hooked("adamw_8bit")

    def fail(_):
        raise MemoryError

    with model.blocks[0].up.weight.register_hook(fail), pytest.raises(MemoryError):
        model(batch(0)).backward()
    run(model, optimizer, range(1), call_step=False)
    assert optimizer.state[model.blocks[1].up.weight]["step"] == 2
    assert optimizer.state[model.blocks[0].up.weight]["step"] == 1


def test_a_second_gradient_after_the_step_is_an_error():
    model = Network(reentrant=True)
    model.blocks[1] = model.blocks[0]
    altopt.step_in_backward(make_optimizer(model, "adamw_8bit"))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(batch(0)).backward()


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("galore", {"max_grad_norm": 1.0}, "global-norm clipping.*percentile_clipping"),
        ("galore", {"grad_scaler": torch.amp.GradScaler("cpu")}, "GradScaler.*bf16"),
        ("galore", {"accumulation_steps": 0}, "accumulation_steps"),
        ("galore/residual", {"accumulation_steps": 2}, "residual=True needs the whole gradient"),
    ],
)
def test_what_cannot_work_is_refused_at_set_up(kind, options, cause):
    model = Network()
    optimizer = make_optimizer(model, kind)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=cause):
        altopt.step_in_backward(optimizer, **options)
    model(batch(0)).backward()
    assert_identical(snapshot(optimizer), before)


def test_other_optimizers_are_refused():
    with pytest.raises(TypeError, match="one of altopt's optimizers, not SGD"):
        altopt.step_in_backward(torch.optim.SGD(Network().parameters()))


@pytest.mark.parametrize("parts", [1, 2])
def test_backward_may_run_inside_a_compiled_function(parts):
    model, optimizer, _ = hooked("galore_8bit", parts)
    eager, eager_optimizer, _ = hooked("galore_8bit", parts)
    backward = torch.compile(lambda loss: loss.backward(), backend="eager")
    for step in range(4 * parts):
        backward(model(batch(step)))
        eager(batch(step)).backward()
    assert_identical(snapshot(optimizer), snapshot(eager_optimizer))


@pytest.mark.parametrize(("declared", "passes"), [(1, 4), (2, 3)])
def test_more_passes_than_were_declared_are_told_at_the_first_step(declared, passes):
    model, optimizer, _ = hooked("adamw_8bit", declared)
    with pytest.warns(altopt.AltoptWarning, match="several steps for one.*accumulation_steps"):
        run(model, optimizer, range(1), passes)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_factor_that_is_thawed_or_frozen_later_steps_as_ever(parts):
    def train(hook):
        torch.manual_seed(0)
        a, b = torch.nn.Parameter(torch.randn(4, 16), requires_grad=False), torch.nn.Parameter(torch.randn(16, 4))
        optimizer = altopt.ScaledAdamW([("l.lora_A", a), ("l.lora_B", b)], lr=1e-2, optimizer_reg=1e-2)
        if hook:
            altopt.step_in_backward(optimizer, parts)
        for step in range(6):
            a.requires_grad_(step >= 2), b.requires_grad_(step < 4)
            for _ in range(parts):
                (torch.randn(8, 16) @ a.T @ b.T).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return a, b

    torch.testing.assert_close(train(hook=True), train(hook=False))


@pytest.mark.parametrize("drop", [lambda o: o.zero_grad(), lambda o: o.load_state_dict(o.state_dict())])
def test_an_abandoned_window_is_dropped(drop):
    (model, optimizer, _), (twin, twins, _) = hooked("galore", 4), hooked("galore", 4)
    run(model, optimizer, range(1), 4)
    model(batch(9)).backward()
    drop(optimizer)
    assert_identical(run(model, optimizer, range(1, 3), 4), run(twin, twins, range(3), 4))


def test_zeroing_before_every_micro_batch_is_told():
    model, optimizer, _ = hooked("galore", 4)
    model(batch(0)).backward()
    optimizer.zero_grad()
    model(batch(1)).backward()
    with pytest.warns(altopt.AltoptWarning, match="only between windows"):
        optimizer.zero_grad()

    def go_on():
        for _ in range(10):
            model(batch(1)).backward()
            optimizer.zero_grad()

    with pytest.warns(altopt.AltoptWarning), pytest.raises(RuntimeError, match="nothing trains"):
        go_on()


@pytest.mark.parametrize("comes_first", [True, False])
def test_a_users_gradient_hook_acts_before_the_step_whenever_it_was_added(comes_first):
    def moved(in_backward):
        (weight,) = parameters((8, 8))
        before, optimizer = weight.detach().clone(), altopt.AdamW8bit([weight], weight_decay=0)
        actions = [lambda: weight.register_post_accumulate_grad_hook(clip)]
        actions.insert(comes_first, lambda: in_backward and altopt.step_in_backward(optimizer))
        for action in actions:
            action()
        weight.square().sum().backward()
        optimizer.step()
        return weight.detach() - before

    def clip(param):
        torch.nn.utils.clip_grad_norm_(param, 1e-9)

    assert torch.equal(moved(True), moved(False))


def test_a_loops_own_clipping_is_refused_and_measuring_is_not():
    (weight,), (other,) = parameters((8, 8)), parameters((8, 8))
    with altopt.step_in_backward(altopt.AdamW8bit([weight])):
        (weight + other).sum().backward()
        assert torch.nn.utils.clip_grad_norm_([weight, other], float("inf")) == 8
        assert torch.nn.utils.clip_grad_norm_(other, 1.0) == 8
        with pytest.raises(ValueError, match="global-norm clipping"):
            torch.nn.utils.clip_grad_norm_([weight, other], 1.0)
    assert torch.nn.utils.clip_grad_norm_(weight, 1.0) == 0


def test_the_weights_keep_the_optimizer_alive_and_nothing_else_does():
    (weight,) = parameters((8, 8))
    altopt.step_in_backward(optimizer := altopt.AdamW8bit([weight]))
    reference, before = weakref.ref(optimizer), weight.detach().clone()
    del optimizer
    gc.collect()
    weight.sum().backward()
    assert not torch.equal(weight, before)
    assert not pickle.loads(pickle.dumps(weight))._backward_hooks
    del weight
    gc.collect()
    assert reference() is None
