"""Narrow weights train as float ones would on the same gradients, and none of an update is lost."""

import copy

import pytest
import torch
from torch import nn

import altopt
from altopt.cli.task import checkpointing_method
from altopt.narrow import matrix, store
from altopt.narrow.model import narrow_weights_of
from altopt.narrow.tensor import NarrowWeight
from tests.low_rank.models import language_model, loss_of, tokens
from tests.narrow.models import OPTIONS, as_the_layers_see, prepared, rounded_twin, saved, train
from tests.variants import each_backend


def distance(got, wanted, start=0):
    return ((got - wanted).norm() / (wanted - start).norm()).item()


@pytest.fixture
def _small_slabs(monkeypatch):
    monkeypatch.setattr(matrix, "slab_height", lambda *_: 16)
    monkeypatch.setattr(store, "merged_at_once", lambda _: 500)


@pytest.mark.parametrize(
    ("family", "tied", "options"),
    [
        ("llama", False, {}),
        ("gemma", True, {"bits": 8, "method": "galore_adamw"}),
        ("gpt2", True, {"method": "galore_adamw_8bit", "proj_type": "reverse_std"}),
        ("llama", True, {"method": "galore_adamw", "proj_type": "full", "low_rank_backward": False}),
    ],
)
@pytest.mark.usefixtures("_small_slabs")
def test_each_step_is_that_of_a_float_model_with_the_rounded_weights(family, tied, options):
    """The float model is set to the narrow one's rounded weights before each step, and its moves are added up."""
    model, optimizer = prepared(family, tied, weight_decay=0.0, **options)
    twin, start = language_model(family, tied), saved(model)
    own = {key: value for key, value in options.items() if key != "bits"}
    theirs, moves = altopt.prepare(twin, 1e-3, weight_decay=0.0, **OPTIONS | own), 0
    assert len(narrow_weights_of(model)) == sum(param.ndim == 2 for param in model.parameters())
    for step in range(5):
        for param, narrow in zip(twin.parameters(), model.parameters(), strict=True):
            param.data.copy_(as_the_layers_see(narrow))
        before = saved(twin)
        train(twin, theirs, [step]), train(model, optimizer, [step])
        moves = moves + saved(twin) - before
    assert distance(saved(model) - start, moves) < 1e-2


def layer_and_twin(bits, dtype=torch.float32, device="cpu", shape=(70, 24), **options):
    """The loss is linear in the weight, so rounding does not change its gradient. The twin is in fp32."""
    layer = nn.Linear(*shape, bias=False).to(dtype)
    twin, options = copy.deepcopy(layer).float(), {"rank": 4, "target_modules": ["weight"], **options}
    optimizers = altopt.prepare(layer.to(device), weight_bits=bits, **options), altopt.prepare(twin, **options)

    def step(seed):
        inputs, pulls = (torch.randn(8, size, generator=torch.Generator().manual_seed(seed)) for size in shape)
        for model, optimizer in zip((layer, twin), optimizers, strict=True):
            model(inputs.bfloat16().to(model.weight.device, model.weight.dtype)).backward(
                pulls.bfloat16().to(model.weight.device, model.weight.dtype)
            )
            optimizer.step(), optimizer.zero_grad()

    return layer, twin, step


@each_backend
@pytest.mark.parametrize("shape", [(70, 24), (24, 70)])
def test_the_true_weights_are_a_float_runs_with_its_decay(variant, shape):
    options = {"lr": 1e-2, "weight_decay": 2.0, "update_proj_gap": 2, "method": "galore_adamw", "eps": 0.1}
    layer, twin, step = layer_and_twin(4, device=variant.device, shape=shape, refresh="svd", **options)
    layer.weight.store.backend_choice, start = variant.name, saved(layer)
    for seed in range(3):
        step(seed)
    assert distance(saved(layer), saved(twin), start) < 1e-4


def test_a_thousand_tiny_steps_add_up():
    """The twin starts each step from zero, so that it holds that step's update unrounded."""
    layer, twin, step = layer_and_twin(4, lr=1e-6, weight_decay=0.0, method="galore_adamw", update_proj_gap=200)
    start, total = saved(layer).double(), 0
    for seed in range(1000):
        twin.weight.data.zero_()
        step(seed // 50)
        total = total + saved(twin).double()
    assert total.abs().mean() > 1e-4
    assert distance(saved(layer).double() - start, total) < 1e-3


@pytest.mark.parametrize("shape", [(70, 24), (24, 70)])
@pytest.mark.usefixtures("_small_slabs")
def test_within_the_subspace_the_layers_see_the_true_weight(shape):
    layer, _, step = layer_and_twin(4, shape=shape, lr=1e-2, weight_decay=5.0, update_proj_gap=2)
    for seed in range(4):
        step(seed)
        error, (down, across) = as_the_layers_see(layer.weight) - layer.weight.data, layer.weight.store.matrix().update
        assert (down.T @ error if shape[0] > shape[1] else error @ across).norm() < 1e-4 * error.norm()


def test_a_bf16_master_is_rounded_without_bias():
    """Each merge moves a weight by about a tenth of its spacing, which rounding to nearest would drop."""
    layer, twin, step = layer_and_twin(4, torch.bfloat16, shape=(256, 128), lr=1e-6, update_proj_gap=10)
    start = saved(layer).float()
    for _ in range(55):
        step(0)
    moved, wanted = saved(layer).float() - start, saved(twin) - start
    assert float(moved @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("count", [1, 12], ids=["thin products", "an update in the slabs"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.usefixtures("_small_slabs")
def test_every_kind_of_pass_sees_the_pending_update(family, count):
    model, optimizer = prepared(family, tied=True, lr=3e-2)
    train(model, optimizer, 2)
    twin, ids = rounded_twin(model).eval(), tokens(9)[:count, :8]
    wanted = twin(ids).logits
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(model.eval()(ids).logits, wanted)
    torch.testing.assert_close(copy.deepcopy(model)(ids).logits, wanted)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(ids, **options), twin.generate(ids, **options))
    with torch.autocast("cpu"):
        assert distance(copy.deepcopy(model)(ids).logits.float(), wanted) < 2e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checkpointing_and_accumulation_change_nothing(dtype):
    results = []
    for checkpoints in (False, True):
        model, optimizer = prepared(dtype=dtype)
        if checkpoints:
            getattr(model, checkpointing_method())()
        for step in range(4):
            for part in range(2):
                with torch.autocast("cpu"):
                    loss = loss_of(model, tokens(step, part, 2))
                loss.backward()
            optimizer.step(), optimizer.zero_grad()
        results.append(saved(model))
    assert torch.equal(*results)


def test_the_backward_pass_keeps_no_decoded_weight():
    model, _ = prepared()
    shapes, kept = {param.shape for param in narrow_weights_of(model)}, []
    for each in (model, copy.deepcopy(model)):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda each: each):
            loss_of(each, tokens(0))
    assert any(type(each) is NarrowWeight for each in kept)
    assert not [each for each in kept if type(each) is torch.Tensor and {each.shape, each.shape[::-1]} & shapes]


def test_a_step_that_a_scaler_skips_merges_nothing():
    model, optimizer = prepared()
    train(model, optimizer, 3)
    scaler, before = torch.amp.GradScaler("cpu"), saved(model)
    masters = [weight.store.master for weight in narrow_weights_of(model)]
    scaler.scale(loss_of(model, tokens(3)) * 1e38).backward()
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert [weight.store.master for weight in narrow_weights_of(model)] == masters
    assert torch.equal(saved(model), before)
    train(model, optimizer, 1)
    assert set(masters).isdisjoint(weight.store.master for weight in narrow_weights_of(model))


def test_wiping_the_optimizers_state_loses_nothing():
    model, optimizer = prepared(lr=3e-2)
    train(model, optimizer, 2)
    before, logits = saved(model), model(tokens(9)).logits
    for value in (value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)):
        value.zero_()
    assert torch.equal(model(tokens(9)).logits, logits)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    train(model, optimizer, 2)
    assert torch.equal(saved(model), before)


def test_a_frozen_weight_is_narrow_stays_as_it_is_and_trains_once_it_thaws():
    model = language_model()
    start = model.lm_head.requires_grad_(False).weight.clone()
    optimizer = altopt.prepare(model, 1e-2, weight_bits=4, **OPTIONS)
    train(model, optimizer, 4)
    assert (model.lm_head.weight.store.bits, model.model.layers[0].mlp.up_proj.weight.store.bits) == (8, 4)
    assert torch.equal(model.lm_head.weight, start)
    model.requires_grad_()
    train(model, optimizer, 1)
    assert not torch.equal(model.lm_head.weight, start)


def test_a_step_between_the_passes_is_an_error():
    model, optimizer = prepared(fused_head=False)
    first, second = loss_of(model, tokens(0)), loss_of(model, tokens(1))
    first.backward(), optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_stepping_in_backward_and_compiling_give_the_same_run():
    def run(wrap=lambda model: model, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 24), nn.Tanh())
        optimizer = altopt.prepare(model, 1e-2, weight_bits=4, refresh="svd", target_modules=["0", "2"], **options)
        for _ in range(4):
            wrap(model)(torch.randn(32, 24)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return saved(model)

    wanted = run(**OPTIONS)
    torch.testing.assert_close(run(step_in_backward=True, **OPTIONS), wanted, atol=1e-4, rtol=0)
    torch.testing.assert_close(run(lambda model: torch.compile(model, backend="aot_eager"), **OPTIONS), wanted)


@pytest.mark.gpu(needs=1)
def test_on_a_gpu_the_floats_stay_on_the_host_and_a_steady_step_never_waits():
    model = altopt.quantize(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)), nn.Tanh(), nn.Linear(256, 2)))
    floats, before = sum(param.numel() * 4 for param in model.parameters()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optimizer, start = altopt.prepare(model.cuda(), 1e-3, rank=4, update_proj_gap=2), saved(model)
    assert torch.cuda.memory_allocated() - before < 0.16 * floats
    for step in range(4):
        inputs = torch.randn(8, 256).cuda()
        torch.cuda.set_sync_debug_mode("error" if step == 3 else "default")
        try:
            model(inputs).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not any(weight.store.is_in_a_file for weight in narrow_weights_of(model))
    learned = saved(model)
    assert not torch.equal(learned, start)
    assert torch.equal(saved(altopt.restore(model)), learned)
    assert all(param.is_cpu for param in model.parameters())
    assert torch.cuda.max_memory_allocated() - before < 0.7 * floats  # A refresh forms one gradient.
