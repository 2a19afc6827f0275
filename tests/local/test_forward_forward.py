import copy

import pytest
import torch
from torch.nn.functional import softplus

from altopt.local.language import shuffle_tokens
from altopt.local.splitting import split_model
from tests.local.models import (
    LAYOUTS,
    changed,
    counting,
    each_layout,
    gradients_at_steps,
    hugging_face,
    make,
    nano,
    padded,
    task_loss,
    weights,
)


def inputs_seen_by(embedding):
    seen = []
    embedding.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    return seen


@each_layout
@pytest.mark.parametrize(("threshold", "centered"), [(2.0, False), ("auto", False), ("auto", True)])
def test_gradients_and_metrics_follow_the_formulas(layout, threshold, centered):
    model, batch = LAYOUTS[layout](), padded()
    twin = copy.deepcopy(model)
    method = make("forward-forward", model, threshold=threshold, centered=centered, max_grad_norm=None)
    seen, both = gradients_at_steps(method), inputs_seen_by(split_model(model)[0].inputs[0])
    returned = method.step(batch, batch["input_ids"])

    pieces, real, losses = split_model(twin)[0], batch["attention_mask"].bool(), []
    hidden, blocks = pieces.start(both[-1], real.repeat(2, 1))
    for index, block in enumerate(blocks):
        hidden = block(hidden.detach())
        if centered:
            hidden.register_hook(lambda grad: (grad - grad[real.repeat(2, 1)].mean(0)) * real.repeat(2, 1)[..., None])
        goodness = torch.stack([half[real] for half in hidden.square().mean(-1).chunk(2)])
        positive, negative = 20 * (goodness / goodness.mean() - 1) if threshold == "auto" else goodness - threshold
        losses.append(softplus(-positive).mean() + softplus(negative).mean())
        means = goodness.mean(1).tolist()
        expected = {"positive_goodness": means[0], "negative_goodness": means[1], "separation": means[0] - means[1]}
        for name, value in expected.items():
            assert method.metrics[f"block_{index}/{name}"] == pytest.approx(value, abs=1e-5)
    task = task_loss(pieces.logits(hidden.detach()[:4]), batch["input_ids"])
    (sum(losses) + task).backward()
    assert returned == pytest.approx(sum(losses).item() / 3, rel=1e-5)
    assert method.metrics["task_loss"] == pytest.approx(task.item(), rel=1e-5)
    expected = {name: [param.grad] for name, param in twin.named_parameters() if param.grad is not None}
    torch.testing.assert_close(seen, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("tied", "fixed"), [(False, {"wte.weight", "wpe.weight"}), (True, {"wpe.weight"})])
def test_the_embeddings_stay_fixed_unless_tied_to_the_head(tied, fixed):
    model = nano(tied=tied)
    before = weights(model)
    make("forward-forward", model).step(counting())
    assert set(before) - changed(model, before) == fixed


def test_a_model_that_would_train_only_its_embeddings_is_refused():
    model = nano().requires_grad_(False)
    model.wte.requires_grad_()
    with pytest.raises(ValueError, match="only the embeddings require a gradient"):
        make("forward-forward", model)


def test_a_shuffle_is_uniform_over_the_real_tokens_and_leaves_padding_in_place():
    mask = torch.tensor([[0, 1, 1, 0, 1, 0], [1, 1, 1, 0, 0, 0]], dtype=torch.bool).repeat(600, 1)
    ids = torch.arange(6).expand(len(mask), 6)
    shuffled = shuffle_tokens(ids, mask, torch.Generator().manual_seed(0))
    assert torch.equal(shuffled[~mask], ids[~mask])
    assert torch.equal(shuffled.sort().values, ids)
    counts = shuffled[::2].unique(dim=0, return_counts=True)[1]
    assert len(counts) == 6
    assert counts.min() > 70


def test_each_step_and_seed_has_its_own_negatives():
    negatives = []
    for seed in (0, 1):
        model = nano()
        method, seen = make("forward-forward", model, seed=seed), inputs_seen_by(model.wte)
        method.step(counting())
        method.step(counting())
        negatives += [ids[4:] for ids in seen[-2:]]
    assert len(torch.stack(negatives).unique(dim=0)) == 4
    assert all(torch.equal(ids.sort().values, counting()["input_ids"].sort().values) for ids in negatives)


def test_it_learns_to_rank_real_rows_above_shuffled_ones():
    method = make("forward-forward", nano(2, width=32))
    real = counting(seed=1000, rows=100)["input_ids"]
    shuffled = shuffle_tokens(real, None, torch.Generator().manual_seed(0))

    def ranked():
        return (method.goodness({"input_ids": real}) > method.goodness({"input_ids": shuffled})).float().mean()

    assert ranked() < 0.75
    for step in range(150):
        method.step(counting(step, rows=8))
    assert ranked() >= 0.9
    assert method.metrics["separation"] > 0
    assert method.metrics["task_loss"] < 1


def test_goodness_does_not_depend_on_padding():
    method, ids = make("forward-forward", hugging_face("llama")), counting()["input_ids"]
    mask = (torch.arange(ids.shape[1]) >= 5).expand_as(ids)
    with_padding = method.goodness({"input_ids": ids, "attention_mask": mask})
    torch.testing.assert_close(with_padding, method.goodness({"input_ids": ids[:, 5:]}))
