import copy

import pytest
import torch
from torch import nn

from altopt.local import GradientSynthesizer
from altopt.local.splitting import split_model
from tests.local.models import (
    LAYOUTS,
    WIDTH,
    changed,
    counting,
    each_layout,
    gradients_at_steps,
    logits_of,
    make,
    nano,
    padded,
    task_loss,
    weights,
)

each_synthesizer = pytest.mark.parametrize("kind", ["mlp", "label", "head"])


def watch_blocks(model):
    """Fills with each block's last output, and with the gradients at its output and input."""
    outputs, at_output, at_input = {}, {}, {}
    for index, block in enumerate(model.h):

        def record(_, inputs, output, index=index):
            outputs[index] = output.detach()
            output.register_hook(lambda grad: at_output.update({index: grad.clone()}))
            inputs[0].register_hook(lambda grad: at_input.update({index: grad.clone()}))

        block.register_forward_hook(record)
    return outputs, at_output, at_input


def test_a_synthesizer_is_two_layers_of_the_hidden_width_and_starts_at_zero():
    synthesizer = GradientSynthesizer(8)
    assert [tuple(param.shape) for param in synthesizer.parameters()] == [(8, 8), (8,), (8, 8), (8,)]
    assert torch.equal(synthesizer(torch.randn(2, 3, 8)), torch.zeros(2, 3, 8))
    with pytest.raises(ValueError, match="hidden_size"):
        GradientSynthesizer(0)


@each_layout
def test_the_head_synthesizer_starts_from_the_heads_gradient_and_the_top_gets_the_true_one(layout):
    model, batch = LAYOUTS[layout](), padded()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    twin, method = copy.deepcopy(model), make("head", model, max_grad_norm=None)
    seen = gradients_at_steps(method)
    assert method.step(batch) == pytest.approx(task_loss(logits_of(twin, batch), labels).item(), rel=1e-5)

    pieces, _ = split_model(twin)
    hidden, (*lower, last) = pieces.start(batch["input_ids"], batch["attention_mask"].bool())
    for block in lower:
        output = block(hidden)
        hidden = output.detach().requires_grad_()
        output.backward(torch.autograd.grad(task_loss(pieces.logits(hidden), labels), hidden))
    task_loss(pieces.logits(last(hidden)), labels).backward()
    of_model = {name: grads for name, grads in seen.items() if not name.startswith("synthesizers")}
    torch.testing.assert_close(of_model, {name: [param.grad] for name, param in twin.named_parameters()})


@each_layout
def test_the_warm_up_is_backpropagation_at_the_full_rate(layout):
    model = LAYOUTS[layout]()
    method = make("mlp", model, warmup_steps=2, max_grad_norm=None, weight_decay=0)
    seen = gradients_at_steps(method)
    for step in range(3):
        twin, batch = copy.deepcopy(model), counting(step)
        method.step(batch)
        task_loss(logits_of(twin, batch), batch["input_ids"]).backward()
        true = [torch.allclose(seen[name][step], param.grad, atol=1e-6) for name, param in twin.named_parameters()]
        assert all(true) == (step < 2)
        if step == 0:
            moves = [
                (new - old).abs().max().item() for new, old in zip(model.parameters(), twin.parameters(), strict=True)
            ]
            assert moves == pytest.approx([1e-2] * len(moves), rel=0.01)
    assert all(synthesizer.last.weight.any() for synthesizer in method.synthesizers)


def test_no_gradient_crosses_between_blocks():
    model = nano()
    before = weights(model)
    make("mlp", model, weight_decay=0).step(counting())  # The first prediction is zero.
    assert changed(model, before) == {name for name in before if name.startswith(("h.2.", "ln_f", "lm_head"))}


@each_synthesizer
def test_the_cosine_is_between_what_a_block_stepped_on_and_what_came_from_above(kind):
    model = nano()
    method, (_, at_output, at_input) = make(kind, model), watch_blocks(model)
    for step in range(5):
        method.step(counting(step))
    cosines = []
    for index in range(2):
        predicted, target = (grad.double().flatten() for grad in (at_output[index], at_input[index + 1]))
        cosines.append((predicted @ target / (predicted.norm() * target.norm())).item())
    assert [method.metrics[f"block_{index}/cosine"] for index in range(2)] == pytest.approx(cosines, abs=1e-5)
    assert method.metrics["cosine"] == pytest.approx(sum(cosines) / 2, abs=1e-5)


def test_a_synthesizer_learns_by_squared_error_against_the_scaled_target():
    model = nano(2)
    method, (outputs, _, at_input) = make("mlp", model), watch_blocks(model)
    method.step(counting())
    twin, seen = copy.deepcopy(method.synthesizers[0]), gradients_at_steps(method)
    method.step(counting(1))
    output, target = outputs[0][:, :-1], at_input[1][:, :-1]
    predicted = twin(nn.functional.layer_norm(output, (WIDTH,)))
    nn.functional.mse_loss(predicted, target / target.square().mean().sqrt()).backward()
    for name, param in twin.named_parameters():
        torch.testing.assert_close(seen[f"synthesizers.0.{name}"], [param.grad])


@pytest.mark.parametrize("kind", ["mlp", "label"])
def test_predictions_are_orthogonal_to_the_output_and_zero_where_no_gradient_can_be(kind):
    model = nano(2)
    method, (outputs, at_output, _) = make(kind, model), watch_blocks(model)
    for step in range(3):
        method.step(padded(step))
    predicted = at_output[0]
    assert nn.functional.cosine_similarity(predicted, outputs[0], dim=-1).abs().max() < 1e-4
    assert (predicted[1].norm(dim=-1) > 0).tolist() == [True] * 6 + [False] * 6
    assert (predicted[2].norm(dim=-1) > 0).tolist() == [True] * 4 + [False] + [True] * 6 + [False]


@pytest.mark.parametrize(("kind", "uses_labels"), [("mlp", False), ("label", True), ("head", True)])
def test_only_the_mlp_is_blind_to_the_labels(kind, uses_labels):
    method, predictions = make(kind, nano(2)), []
    method.step(counting())
    for labels in (counting(1), counting(2)):
        twin = copy.deepcopy(method)
        _, at_output, _ = watch_blocks(twin.model)
        twin.step(counting(), labels["input_ids"])
        predictions.append(at_output[0])
    assert torch.equal(*predictions) != uses_labels


@each_synthesizer
def test_the_synthesizers_learn_a_steady_target(kind):
    method = make(kind, nano(width=32), main_learning_rate=0)
    method.step(counting(rows=8))
    first = dict(method.metrics)
    for step in range(80):
        method.step(counting(step, rows=8))
    for name in ("block_0/cosine", "block_1/cosine"):
        assert method.metrics[name] > max(0.5, first[name])


@each_synthesizer
def test_the_model_learns(kind):
    method = make(kind, nano())
    losses = [method.step(counting(step, rows=8)) for step in range(60)]
    assert losses[-1] < 0.2 * losses[0]


def test_the_rate_scale_slows_only_the_blocks_that_step_on_predictions():
    model = nano()
    method = make("head", model, prediction_rate_scale=0.1, weight_decay=0)
    before = weights(model)
    method.step(counting())
    for name, param in model.named_parameters():
        rate = 1e-2 if name.startswith(("h.2.", "ln_f", "lm_head")) else 1e-3
        assert (param - before[name]).abs().max().item() == pytest.approx(rate, rel=0.01)
    assert all(optimizer.param_groups[0]["lr"] == 1e-2 for optimizer in method.optimizers)


def test_the_rate_scale_reaches_the_predicted_share_of_a_tied_embeddings_gradient():
    model, grads = nano(tied=True), []
    for scale in (0, 0.1, 1):
        method = make("head", copy.deepcopy(model), prediction_rate_scale=scale, max_grad_norm=None)
        seen = gradients_at_steps(method)
        method.step(counting())
        grads += seen["wte.weight"]
    true, scaled, whole = grads
    assert (whole - true).norm() > 0.01 * true.norm()
    torch.testing.assert_close(scaled, true.lerp(whole, 0.1))


def test_each_blocks_gradient_is_clipped_to_one():
    model = nano()
    model.lm_head.weight.data *= 100
    method = make("head", model)
    seen = gradients_at_steps(method)
    method.step(counting())
    for optimizer in method.optimizers[:3]:
        grads = [seen[name][0].flatten() for name in optimizer.param_groups[0]["param_names"]]
        assert torch.cat(grads).norm().item() == pytest.approx(1, rel=1e-4)


def test_one_block_needs_no_synthesizer():
    method = make("mlp", nano(1))
    losses = [method.step(counting()) for _ in range(3)]
    assert losses[2] < losses[0]
    assert len(method.synthesizers) == 0
