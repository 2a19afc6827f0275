"""The fused head gives a model's own loss and gradients, and forms no logits to do so."""

import copy
import gc
import math
import weakref

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional

import altopt
from altopt.head import chunks
from altopt.head.logits import Hidden, deferring
from altopt.head.operands import Deferral
from tests.head.models import Formed, assert_alike, assert_like_its_own, batch, gradients, own_loss
from tests.low_rank.models import VOCABULARY, galore, language_model, run
from tests.training import relative_error
from tests.variants import each_backend

LABELLED = 12 * 11


@pytest.fixture(params=[1 << 24, 50 * VOCABULARY], ids=["one chunk", "three chunks"])
def _any_chunks(request, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_VALUES", request.param)
    monkeypatch.setattr(chunks, "SLAB_VALUES", request.param // 10)


def with_bias_and_cap():
    model = language_model("gemma")
    model.lm_head, model.config.final_logit_softcapping = nn.Linear(24, VOCABULARY), 2.0
    return model


@pytest.mark.usefixtures("_any_chunks")
@pytest.mark.parametrize("build", [language_model, lambda: language_model("gpt2", True), with_bias_and_cap])
def test_a_whole_head_takes_three_products_of_the_labelled_tokens(build):
    formed = assert_like_its_own(build())
    assert (formed.has_logits, formed.passes()) == (False, 3 * LABELLED)


@pytest.mark.parametrize(("options", "products"), [({}, 2), ({"modules_to_save": ["lm_head"]}, 3)])
def test_lora_under_any_optimizer(options, products):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options)
    formed = assert_like_its_own(get_peft_model(language_model(), config))
    assert (formed.has_logits, formed.passes()) == (False, products * LABELLED)


@each_backend
def test_each_backend(variant):
    head, hidden = nn.Linear(8, 50).to(variant.device), torch.randn(6, 8, device=variant.device, requires_grad=True)
    targets, deferral = torch.tensor([3, -100, 49, 0, -100, 7], device=variant.device), Deferral(variant.name)

    def results():
        loss = functional.cross_entropy(head(hidden) / 3, targets)
        return [loss, *torch.autograd.grad(loss, [hidden, *head.parameters()])]

    with deferring(head, deferral):
        found = results()
    assert_alike(found, results())
    assert (deferral.is_fused, deferral.reader) == (True, None)


@pytest.mark.usefixtures("_any_chunks")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("proj_type", ["std", "reverse_std", "full"])
def test_a_projected_head_trains_as_it_does_unfused(tied, proj_type):
    def train(is_fused):
        model = language_model(tied=tied)
        altopt.low_rank_backward(model, optimizer := galore(model, proj_type=proj_type, options={"eps": 1e-4}))
        if is_fused:
            altopt.fuse_head(model)
        moved = run(model, optimizer, 4, parts=2)
        with Formed() as formed:
            own_loss(model).backward()
        return moved, formed

    (ours, formed), (theirs, _) = train(True), train(False)
    assert relative_error(ours, theirs) < 1e-3
    assert (formed.has_logits, formed.passes()) == (False, 2 * LABELLED)


@pytest.mark.usefixtures("_any_chunks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_gradient_that_a_refresh_reads(dtype):
    class Layer:
        def expected_columns(self):
            return None

        def hand_over(self, accumulator, gradient):
            self.gradient = gradient

    layer, head, hidden = Layer(), nn.Linear(24, VOCABULARY).to(dtype), torch.randn(120, 24).to(dtype)
    targets, weights = torch.randint(VOCABULARY, (120,)), 1000 * torch.randn(120)
    lazy = Hidden.of(hidden, Deferral()).deferred(head.weight, head.bias, layer)
    functional.cross_entropy(lazy.float(), targets, reduction="none").backward(weights)
    wide = copy.deepcopy(head).float()
    [whole] = torch.autograd.grad(
        functional.cross_entropy(wide(hidden.float()), targets, reduction="none"), wide.weight, weights
    )
    right, left, gradient = torch.randn(24, 5), torch.randn(VOCABULARY, 5), layer.gradient
    found = [gradient.times(each, each is left, exactly=exactly) for exactly in (False, True) for each in (right, left)]
    found += gradient.rows(slice(20, 45)), gradient.rows(slice(45, 90))
    expected = [whole @ right, whole.T @ left] * 2 + [whole[20:45], whole[45:]]
    assert_alike(found, expected, max(1e-5, 2 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("is_projected", [False, True])
@pytest.mark.parametrize("reading", ["steady", "refresh"])
def test_no_tensor_grows_with_both_tokens_and_vocabulary(monkeypatch, is_projected, reading):
    monkeypatch.setattr(chunks, "_CHUNK_VALUES", 16 * VOCABULARY)
    model = language_model(tied=True)
    optimizer = altopt.prepare(model, 1e-3, **{"rank": 4} if is_projected else {"method": "adamw_8bit"})
    run(model, optimizer, 1 if reading == "steady" else 0)
    with Formed() as formed:
        own_loss(model).backward()
    assert not formed.has_logits
    assert max(size for shape in formed.products for size in shape if size != VOCABULARY) <= 24


@pytest.mark.usefixtures("_any_chunks")
@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": torch.tensor(500)},
        {"shift_labels": batch(1)["labels"]},
        {"position_ids": torch.arange(16).remainder(5).expand(12, 16)},
        {"ignore_index": 7, "labels": batch()["input_ids"]},
        {"labels": torch.full((12, 16), -100).index_put((torch.tensor(2), torch.tensor(9)), torch.tensor(4))},
        {"return_dict": False},
    ],
    ids=["num_items_in_batch", "shift_labels", "packing", "ignore_index", "one label", "a tuple"],
)
def test_the_models_own_options(inputs):
    assert not assert_like_its_own(with_bias_and_cap(), lambda model: model(**batch() | inputs)[0]).has_logits


def test_with_every_label_ignored_the_loss_is_the_models_and_the_gradients_are_zero():
    model, ignored = with_bias_and_cap(), batch() | {"labels": torch.full((12, 16), -100)}
    run(model, altopt.prepare(model, 1e-3, rank=4), 1)
    loss, *grads = gradients(model, lambda model: model(**ignored).loss)
    assert loss.isnan()
    assert len(grads) == len(list(model.parameters()))
    assert not any(grad.abs().sum() for grad in grads)
    assert model(**ignored, num_items_in_batch=3).loss == 0


@pytest.mark.parametrize("label", [VOCABULARY, -1])
def test_a_label_outside_the_vocabulary(label):
    model = language_model()
    with altopt.fuse_head(model), pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        model(**batch() | {"labels": torch.full((12, 16), label)})


def test_logits_that_overflow():
    model = language_model()
    model.lm_head.weight.data[5] = math.inf
    expected = gradients(model)
    with altopt.fuse_head(model):
        assert [each.isfinite().all() for each in gradients(model)] == [each.isfinite().all() for each in expected]
    assert expected[0].isnan()


@pytest.mark.parametrize("values", [1 << 24, 50 * VOCABULARY])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 2**16)])
@pytest.mark.parametrize("is_cast", [False, True])
def test_narrow_floats_are_as_near_to_fp32_as_the_models_own(dtype, scale, is_cast, values, monkeypatch):
    def loss(model):
        with torch.autocast("cpu", dtype, enabled=is_cast):
            return scale * own_loss(model)

    monkeypatch.setattr(chunks, "_CHUNK_VALUES", values), monkeypatch.setattr(chunks, "SLAB_VALUES", 500)
    exact = gradients(language_model(), lambda model: scale * own_loss(model))
    theirs = gradients(model := language_model().to(torch.float32 if is_cast else dtype), loss)
    with altopt.fuse_head(model), Formed() as formed:
        ours = gradients(model, loss)
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    assert relative_error(ours[1:], exact[1:]) < 1.2 * relative_error(theirs[1:], exact[1:])
    assert not formed.has_logits


@pytest.mark.usefixtures("_any_chunks")
def test_in_fp16_small_probabilities_survive_and_long_sums_do_not_overflow():
    head, hidden, targets = nn.Linear(4, 8, bias=False), torch.full((2000, 4), 100.0), torch.zeros(2000).long()
    head.weight.data.zero_()[1] = 0.05
    head.weight.data[2] = 0.01  # This word has a probability of 1e-7.
    [expected] = torch.autograd.grad(functional.cross_entropy(head(hidden), targets), head.weight)
    with torch.autocast("cpu", torch.float16), deferring(head, Deferral()):
        loss = functional.cross_entropy(head(hidden), targets)
    torch.testing.assert_close(torch.autograd.grad(loss, head.weight)[0][:3], expected[:3], rtol=0.02, atol=0)


def test_a_grad_scaler_steps_as_it_does_unfused():
    def train(fused_head):
        model, scaler = language_model(), torch.amp.GradScaler("cpu")
        optimizer = altopt.prepare(model, 1e-3, rank=8, eps=1e-3, method="galore_adamw", fused_head=fused_head)
        for step in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = model(**batch(step)).loss
            scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return [model.lm_head.weight.detach() - language_model().lm_head.weight.detach()]

    assert relative_error(train(True), train(False)) < 0.05


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    model = language_model()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert not assert_like_its_own(model).has_logits


def test_a_checkpoint_around_the_whole_model():
    def loss(model):
        return torch.utils.checkpoint.checkpoint(own_loss, model, use_reentrant=False)

    assert not assert_like_its_own(with_bias_and_cap(), loss).has_logits


def test_a_retained_graph_and_second_derivatives():
    def twice(model):
        (loss := own_loss(model)).backward(retain_graph=True)
        return 2 * loss

    def penalty(model):
        return sum(
            each.square().sum()
            for each in torch.autograd.grad(own_loss(model), model.lm_head.weight, create_graph=True)
        )

    model = with_bias_and_cap()
    model.set_attn_implementation("eager")
    assert not assert_like_its_own(model, twice).has_logits
    assert_like_its_own(model, penalty)
    with altopt.fuse_head(model):
        (loss := own_loss(model)).backward()
        with pytest.raises(RuntimeError, match=r"second (time|backward pass)"):
            loss.backward()


def test_nothing_reaches_grad_before_backward_and_nothing_outlives_it():
    model, hidden = with_bias_and_cap(), []
    run(model, altopt.prepare(model, 1e-3, rank=4), 1)
    model.model.norm.register_forward_hook(lambda _, __, output: hidden.append(weakref.ref(output.untyped_storage())))
    gc.disable()
    try:
        own_loss(model)
        assert all(param.grad is None for param in model.parameters())
        (loss := own_loss(model)).backward()
        assert [each() for each in hidden] == [None, None]
        assert loss.grad_fn is not None
    finally:
        gc.enable()


def test_a_step_between_forward_and_backward_is_an_error():
    model = language_model()
    with altopt.fuse_head(model):
        loss = own_loss(model)
    with torch.no_grad():
        model.lm_head.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("tied", [False, True])
def test_stepping_during_backward(tied):
    def train(**options):
        model = language_model(tied=tied)
        return run(model, altopt.prepare(model, 1e-3, method="adamw_8bit", eps=1e-4, **options), 2)

    assert relative_error(train(step_in_backward=True), train(fused_head=False)) < 1e-3


def test_blocks_that_are_compiled_one_by_one():
    for block in (model := language_model()).model.layers:
        block.compile(backend="eager")
    expected = gradients(model)
    with altopt.fuse_head(model):
        assert_alike(gradients(model), expected)
        assert model(**batch()).logits.lazy.operands.deferral.is_fused


def test_accelerates_mixed_precision_reads_no_logits():
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(language_model())
    assert not assert_like_its_own(model, tolerance=0.02).has_logits
