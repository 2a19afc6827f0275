import copy
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot, softplus

import altopt
from tests.local.models import assert_same_state, changed, gradients_at_steps, weights
from tests.training import through_a_file

CLASSES = 4
SETTINGS = {
    "goodness": (altopt.ForwardForward, {"threshold": "auto", "learning_rate": 1e-2}),
    "neutral": (altopt.ForwardForward, {"threshold": "auto", "learning_rate": 1e-2, "predict_by": "head"}),
    "label": (
        altopt.SyntheticGradients,
        {"synthesizer": "label", "main_learning_rate": 1e-2, "synth_learning_rate": 1e-2},
    ),
}
each_kind = pytest.mark.parametrize("kind", SETTINGS)


def make(kind, model, **changes):
    return SETTINGS[kind][0](model, SETTINGS[kind][1] | changes)


def dense(widths=(24, 16)):
    first, second = widths
    layers = nn.Linear(64, first), nn.ReLU(inplace=True), nn.Linear(first, second), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(second, CLASSES))


def convolutional():
    first = nn.Sequential(nn.Conv2d(1, 12, 3), nn.BatchNorm2d(12), nn.ReLU())
    second = nn.Conv2d(12, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(first, *second, nn.Linear(144, 24), nn.ReLU(), nn.Linear(24, CLASSES))


def stripes(seed, count=32):
    """Of a direction for each class, at any phase."""
    random = torch.Generator().manual_seed(seed)
    labels, phases = torch.randint(CLASSES, (count,), generator=random), 6.3 * torch.rand(count, 1, 1, generator=random)
    down, across = torch.tensor([[0, 1.5], [1.5, 0], [1, 1], [1, -1]])[labels].T[..., None, None]
    waves = (down * torch.arange(8)[:, None] + across * torch.arange(8) + phases).sin()
    return (waves + 0.2 * torch.randn(waves.shape, generator=random))[:, None], labels


@each_kind
@pytest.mark.parametrize("network", [dense, convolutional])
def test_every_weight_trains_and_it_learns(kind, network):
    method, (images, labels) = make(kind, network()), stripes(-1, 400)
    before = weights(method.model)
    for step in range(300):
        method.step(*stripes(step))
    state = copy.deepcopy(method.model.state_dict())
    assert (method.predict(images).argmax(1) == labels).float().mean() > 0.9
    assert changed(method.model, before) == set(before)
    assert_same_state(method.model.state_dict(), state)
    assert all(module.training for module in method.model.modules())


def test_forward_forward_follows_the_papers_formulas():
    model, (images, labels), inputs = dense(), stripes(0), []
    twin, method = copy.deepcopy(model), altopt.ForwardForward(model, {"threshold": 2, "max_grad_norm": None})
    method.predict(images)
    write = method._task.with_labels
    method._task.with_labels = lambda *given: (inputs.append(write(*given)), inputs[-1])[1]
    seen = gradients_at_steps(method)
    returned = method.step(images, labels)

    def unit(x):
        return x.detach() / x.detach().square().mean(1, keepdim=True).sqrt()

    (neutral, both), peaks = inputs, images.flatten(1).abs().amax(1, keepdim=True)
    assert torch.equal(both[:32, :CLASSES], one_hot(labels) * peaks)
    assert torch.equal(both[32:, :CLASSES].sum(1, keepdim=True), peaks)
    assert not (both[32:, :CLASSES].argmax(1) == labels).any()
    assert torch.equal(neutral[:, :CLASSES], peaks.expand(-1, CLASSES) / CLASSES)
    assert torch.equal(both[:, CLASSES:], images.flatten(1)[:, CLASSES:].repeat(2, 1))
    losses = []
    for block in (twin[1:3], twin[3:5]):
        both, neutral = block(unit(both)), block(unit(neutral))
        positive, negative = both.square().mean(1).chunk(2)
        losses.append(softplus(2 - positive).mean() + softplus(negative - 2).mean())
    (sum(losses) + cross_entropy(twin[5](unit(neutral)), labels)).backward()
    assert returned == pytest.approx(sum(losses).item() / 2)
    torch.testing.assert_close(seen, {name: [param.grad] for name, param in twin.named_parameters()})
    assert method.goodness(images).shape == method.predict(images).shape == (32, CLASSES)


def test_the_head_synthesizer_starts_from_the_heads_gradient():
    model, (images, labels) = dense((16, 16)), stripes(0)
    twin, method = copy.deepcopy(model), make("label", model, synthesizer="head", max_grad_norm=None)
    seen = gradients_at_steps(method)
    method.step(images, labels)
    cross_entropy(twin[5](twin[:3](images)), labels).backward()
    torch.testing.assert_close(seen["1.weight"], [twin[1].weight.grad])
    with pytest.raises(ValueError, match=r"block 0 gives the shape \(24,\) and the head takes \(16,\)"):
        make("label", dense(), synthesizer="head").step(images, labels)


def test_a_convolutions_synthesizer_predicts_each_places_gradient():
    method, grads = make("label", model := convolutional()), {}
    for step in range(40):
        method.step(*stripes(step))
    model[4].register_forward_hook(lambda _, __, out: out.register_hook(lambda g: grads.update(predicted=g)) and None)
    model[5].register_forward_pre_hook(lambda _, args: args[0].register_hook(lambda g: grads.update(target=g)) and None)
    method.step(*stripes(40))
    cosine = nn.functional.cosine_similarity(grads["predicted"].flatten(), grads["target"].flatten(), dim=0, eps=0)
    assert method.metrics["block_1/cosine"] == pytest.approx(cosine.item(), abs=1e-4)


@each_kind
def test_a_resumed_run_is_bit_for_bit_the_same(kind):
    whole, resumed = make(kind, convolutional()), make(kind, convolutional())
    for step in range(3):
        whole.step(*stripes(step))
    resumed.model.load_state_dict(whole.model.state_dict())
    resumed.load_state_dict(through_a_file(whole.state_dict()))
    for step in range(3, 6):
        assert resumed.step(*stripes(step)) == whole.step(*stripes(step))
    assert_same_state(resumed.state_dict(), whole.state_dict())


@each_kind
def test_ignored_labels_a_blank_image_and_one_sample_leave_everything_finite(kind):
    method, (images, labels) = make(kind, dense()), stripes(0)
    for batch in [(images, labels * 0 - 100), (images * 0, labels), (images[:1], labels[:1].int()), (images, labels)]:
        method.step(*batch)
        assert torch.tensor(list(method.metrics.values())).isfinite().all()


IMAGES, LABELS = stripes(0)


@each_kind
@pytest.mark.parametrize(
    ("inputs", "labels", "cause"),
    [
        (IMAGES, LABELS + 1, "must lie in the model's classes, from 0 to 3"),
        (IMAGES, LABELS - 1, "must lie in the model's classes"),
        (IMAGES, one_hot(LABELS), r"labels must have the shape \(32,\)"),
        (IMAGES, LABELS.float(), "labels must be a tensor of integers"),
        (IMAGES, None, "labels must be a tensor of integers"),
        (IMAGES[..., 1:], LABELS, r"cannot take samples of .* shape \(1, 8, 7\)"),
        (IMAGES.byte(), LABELS, "cannot take samples of torch.uint8"),
        (IMAGES[:0], LABELS[:0], "one or more samples"),
        ({"input_ids": IMAGES}, LABELS, "must be a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_is_refused_before_any_change(kind, inputs, labels, cause):
    method = make(kind, convolutional())
    before = copy.deepcopy((method.model.state_dict(), method.state_dict()))
    with pytest.raises((TypeError, ValueError), match=cause):
        method.step(inputs, labels)
    assert_same_state((method.model.state_dict(), method.state_dict()), before)


def test_a_label_survives_an_input_stage_that_pools():
    method = make("goodness", nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 8), nn.Linear(8, CLASSES)))
    assert len(method.goodness(IMAGES)[0].unique()) == CLASSES


def with_batch_norm_in_the_head():
    head = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, CLASSES))
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, 8), head)


def test_the_heads_statistics_are_those_of_its_own_input():
    make("label", model := with_batch_norm_in_the_head(), synthesizer="head").step(IMAGES, LABELS)
    assert model[-1][0].num_batches_tracked == 1


@each_kind
def test_one_sample_that_batch_norm_refuses_changes_nothing(kind):
    before = copy.deepcopy((model := with_batch_norm_in_the_head()).state_dict())
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        make(kind, model).step(IMAGES[:1], LABELS[:1])
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize(("width", "samples"), [(2, 32), (24, 1)])
def test_a_narrow_stage_and_a_single_sample_keep_their_prediction(width, samples):
    method = make(
        "label", nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, 8), nn.Linear(8, CLASSES))
    )
    for _ in range(10):
        method.step(IMAGES[:samples], LABELS[:samples])
    assert method.metrics["cosine"] > 0.2


def test_an_input_too_small_for_the_label_is_refused():
    with pytest.raises(ValueError, match="3 values is too small to hold a label of 4 classes"):
        make("goodness", nn.Sequential(nn.Linear(3, 8), nn.Linear(8, CLASSES))).step(torch.ones(32, 3), LABELS)


@each_kind
@pytest.mark.parametrize(
    ("children", "cause"),
    [
        ([nn.Flatten(), nn.Linear(4, 4)], "has no blocks"),
        ([nn.Linear(4, 4), nn.Linear(4, 4), nn.LogSoftmax(1)], "last child must be the head.*LogSoftmax"),
        ([nn.LazyLinear(4), nn.Linear(4, 4)], "lazy layers"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused(kind, children, cause):
    with pytest.raises(ValueError, match=cause):
        make(kind, nn.Sequential(*children))


@pytest.mark.parametrize("method", ["forward-forward", "synthetic-gradients"])
def test_the_example_learns_from_the_file_that_it_is_given(tmp_path, monkeypatch, capsys, method):
    labels = np.arange(1000) % 10
    images = np.kron(np.eye(14)[2 + labels][:, :, None], np.full((1, 2, 28), 255)).astype(np.uint8)
    np.savez(tmp_path / "bars.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    script = Path(__file__).parents[2] / "examples/mnist.py"
    arguments = [str(script), str(tmp_path / "bars.npz"), method, "--epochs", "10", "--widths", "64", "64"]
    monkeypatch.setattr(sys, "argv", arguments)
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.startswith(f"{method}: 0.00% test error")
