"""An adaptive scheme keeps its budget on the batch in hand, whatever batches came before."""

import operator

import pytest
import torch
from torch import nn

import altopt.vcas
from altopt.vcas.selection import Selection
from tests import fake_gpu
from tests.variants import on
from tests.vcas import models
from tests.vcas.test_adaptive import adaptive, always_pays, run, uneven_loss

pytestmark = always_pays
SHAPE = (16, 6, models.WIDTH)
BUDGET = 0.05
WEIGHTS = {
    "all": torch.ones(16, 6),
    "one-sample": torch.eye(16)[0, :, None].expand(16, 6),
    "half-the-samples": (torch.arange(16) % 2)[:, None].expand(16, 6),
    "one-token": torch.eye(6)[0].expand(16, 6),
    "a-few-matter": 0.5 ** torch.arange(16.0)[:, None] * 0.3 ** torch.arange(6.0),
}


def blocks_on(device="cpu", **options):
    model = nn.Sequential(models.Block(), models.Block()).to(device)
    return model, altopt.vcas.apply(model, seed=0, **options)


def weighted_loss(model, kind, seed):
    x, signs = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(seed))
    device = model[0].up.weight.device
    return (model(x.to(device).requires_grad_()) * (signs * WEIGHTS[kind][..., None]).to(device)).sum()


def flat_gradient(model, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)])


def added_variance(model, scheme, kind, draws):
    """Over the variance between such batches. All the draws follow the ratios that the scheme has now."""
    scheme.sample = False
    exact = torch.stack([flat_gradient(model, weighted_loss(model, kind, seed)) for seed in range(4)])
    scheme.sample = True
    loss = weighted_loss(model, kind, 0)
    errors = torch.stack([flat_gradient(model, loss) - exact[0] for _ in range(draws)])
    return float(errors.square().sum() / draws / exact.var(0).sum())


def learn_from(model, kind):
    run(model, range(2), lambda model, step: weighted_loss(model, kind, 99))


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("one-sample", "all"),
        ("one-sample", "half-the-samples"),
        ("one-token", "all"),
        ("a-few-matter", "all"),
        ("a-few-matter", "one-sample"),
    ],
)
def test_an_unlike_batch_is_within_the_budget(before, now, either_way):
    model, scheme = blocks_on()
    learn_from(model, before)
    assert 1e-4 < added_variance(model, scheme, now, 6) < BUDGET


@on("cuda")
@pytest.mark.parametrize("recompute", [False, True])
def test_so_it_is_where_the_device_counts(variant, recompute):
    model, scheme = blocks_on(variant.device, backend=variant.name, checkpoint=recompute)
    learn_from(model, "a-few-matter")
    assert max(scheme.act_ratio_sched + scheme.w_ratio_list) < 0.5
    assert 1e-4 < added_variance(model, scheme, "all", 2) < BUDGET


def test_ratios_are_shares_of_what_has_a_gradient():
    def ratios(samples, tokens):
        torch.manual_seed(0)
        model, scheme = blocks_on()
        x, signs = (nn.functional.pad(each, (0, 0, 0, tokens, 0, samples)) for each in torch.randn(2, *SHAPE))
        signs[:16, :6] *= WEIGHTS["a-few-matter"][..., None] ** 0.5
        run(model, range(2), lambda model, _: (model(x) * signs).sum())
        return scheme.act_ratio_sched + scheme.w_ratio_list

    assert ratios(48, 10) == ratios(0, 0)
    assert max(ratios(0, 0)) < 0.85


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(needs=1))])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("reads_below", [False, True])
def test_lower_blocks_drop_no_more_samples(device, recompute, reads_below, monkeypatch):
    """They work on those that the top kept, unless the loss gives the others a gradient again."""
    model, _ = blocks_on(device, checkpoint=recompute)
    learn_from(model, "a-few-matter")
    kept, scatter, arrived = [], Selection.scatter, []
    monkeypatch.setattr(Selection, "scatter", lambda self, grad: kept.append(self.kept) or scatter(self, grad))
    x = torch.randn(SHAPE).requires_grad_().to(device, copy=True)
    (below := model[0](x)).register_hook(lambda grad: arrived.append(grad.sum((0, 1))))
    loss = (model[1](below) * WEIGHTS["a-few-matter"][..., None].to(device)).sum()
    model.zero_grad()
    (loss + below.sum() if reads_below else loss).backward()
    assert kept == [kept[0]] * (1 if reads_below else 2)
    assert kept[0] < 8
    torch.testing.assert_close(model[0].down.bias.grad, arrived[0])


@pytest.mark.gpu(fake="a real one counts no waits")
@on("triton", "cuda")
def test_a_gpu_runs_dry_once_in_a_pass(variant):
    model, _ = blocks_on(variant.device, backend=variant.name)
    learn_from(model, "a-few-matter")
    loss = weighted_loss(model, "a-few-matter", 0)
    with fake_gpu.counting() as counts:
        loss.backward()
    assert counts.syncs == 1


def test_a_block_that_is_called_again_spends_the_budget_once():
    model = models.Stack(depth=1, call=lambda block, x: block(block(block(x))))
    altopt.vcas.apply(model)
    run(model, range(2))
    live = []
    model.stem.register_full_backward_pre_hook(lambda _, grads: live.append(grads[0].flatten(1).any(1)))
    model.blocks[0].down.register_full_backward_pre_hook(lambda _, grads: live.append(grads[0].flatten(1).any(1)))
    with pytest.warns(UserWarning, match="Full backward hook"):
        run(model, [2])
    assert [each.tolist() for each in live] == [live[0].tolist()] * 4
    assert not live[0].all()


def by_default(**options):
    torch.manual_seed(0)
    model = models.Stack(call=operator.call)
    return model, altopt.vcas.apply(model, seed=0, **options)


def probe(model, scheme, batches=2):
    return scheme.adapt(lambda step: uneven_loss(model, step), range(batches))


def test_apply_is_adaptive_by_default():
    (model, scheme), (asked, _) = by_default(), adaptive()
    torch.testing.assert_close(run(model, range(4)), run(asked, range(4)), rtol=0, atol=0)
    assert max(scheme.act_ratio_sched + scheme.w_ratio_list) < 1
    assert not altopt.vcas.VcasSampleScheme().adaptive


@pytest.mark.parametrize("passes", [0, 1, 3])
def test_by_default_a_probe_takes_over_and_starts_from_exact(passes):
    (model, scheme), (twin, probing) = by_default(), by_default(adaptive=False)
    run(model, range(passes))
    before, pending = scheme.state_dict(), uneven_loss(model, 0)
    with pytest.raises(ValueError, match="needs cal_var_m"):
        probe(model, scheme, batches=1)
    assert scheme.adaptive
    logs, expected = probe(model, scheme), probe(twin, probing)
    pending.backward()
    assert not scheme.adaptive
    assert (logs["steps"], logs["act_var"], logs["w_var"]) == (0, 0, 0)
    assert scheme.state_dict()["probes"] == 1
    assert (logs["s"], scheme.act_ratio_sched) == (expected["s"], probing.act_ratio_sched)
    assert scheme.w_ratio_list == probing.w_ratio_list == [0.95] * 4
    scheme.load_state_dict(before)
    assert scheme.adaptive


def test_by_default_ratios_that_are_set_or_a_probing_runs_state_take_over():
    (model, scheme), (_, resumed) = by_default(), by_default()
    run(model, range(3))
    scheme.set_ratios(act=0.5, fixed=False)
    run(model, range(3))
    resumed.load_state_dict(scheme.state_dict())
    for each in (scheme, resumed):
        assert not each.adaptive
        assert each.act_ratio_sched + each.w_ratio_list == [0.5] * 2 + [1] * 4
