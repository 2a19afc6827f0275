"""Probes: what they measure, how the ratios follow, and that they leave no trace."""

import copy
import io
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import altopt.vcas
from altopt.vcas import VcasSampleArguments
from tests.variants import each_backend
from tests.vcas import models
from tests.vcas.statistics import draws, gradient

WEIGHTS = [f"blocks.{block}.{layer}.weight" for block in range(2) for layer in ("up", "down")]


class Noisy(models.Block):
    """Uses every global generator, and changes a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(nn.functional.dropout(x, 0.3)) * (1 + random.random() * np.random.rand())


def probed(model=None, batches=2, **args):
    model = model or models.Stack()
    scheme = altopt.vcas.apply(model, VcasSampleArguments(**{"param_sample_ratio": 1.0} | args))
    return model, scheme, [models.features() for _ in range(batches)], lambda x: model(x).square().mean()


def flat(grads, *leading):
    return torch.cat([grads[name].reshape(*leading, -1) for name in WEIGHTS], -1)


def test_the_variances_are_those_of_the_gradients():
    model, scheme, batches, loss_fn = probed(batches=12, cal_var_m=12)
    exact = torch.stack([flat(gradient(model, lambda x=x: loss_fn(x))) for x in batches])
    scheme.set_ratios(act=0.5)
    act_var = np.mean([flat(draws(model, lambda x=x: loss_fn(x), 12), 12).var(0).sum() for x in batches])
    logs = scheme.adapt(loss_fn, batches)
    assert logs["sgd_var"] == pytest.approx(float(exact.var(0).sum()), rel=1e-4)
    assert logs["act_var"] == pytest.approx(act_var, rel=0.25)
    assert logs["w_var"] == 0


def test_a_part_of_the_entries_estimates_the_whole():
    model, scheme, batches, loss_fn = probed(param_sample_ratio=0.3)
    exact = torch.stack([flat(gradient(model, lambda x=x: loss_fn(x))) for x in batches])
    assert scheme.adapt(loss_fn, batches)["sgd_var"] == pytest.approx(float(exact.var(0).sum()), rel=0.25)


@each_backend
def test_one_update_by_the_formulas(variant):
    """Two blocks that pass gradients on unchanged, so that every norm is known."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2, bias=False)) for _ in range(2))).to(variant.device)
    for weight in model.parameters():
        nn.init.eye_(weight)
    args = VcasSampleArguments(s_update_step=0.15, w_var_tau=1e-3, cal_var_freq=10, param_sample_ratio=1.0)
    scheme = altopt.vcas.apply(model, args, backend=variant.name)
    scheme.set_ratios(weight=[1.0, 0.5])
    grad = torch.tensor([[6.0, 0], [0, 3], [0.5, 0], [0.5, 0]], device=variant.device)
    x = torch.tensor([[0.0, 1]] * 4, device=variant.device)
    logs = scheme.adapt(lambda x: (model(x) * grad).sum(), [x, -x])

    q, squares = np.array([1, 0.75, 0.125, 0.125]), np.array([36, 9, 0.25, 0.25])
    keep, rows = 0.6 + 0.4 * 0.5, [0.95, 0.5 / 0.95]  # Two of the four samples hold 85% of the norms.
    flops = ((1 + keep + keep * np.mean(rows)) * 10 + 6 + (1 + 2 * keep) * 4) / 30
    assert scheme.w_ratio_list == pytest.approx(rows)
    assert logs == pytest.approx(
        {"steps": 0, "s": 0.85, "act_ratio_first": keep, "act_ratio_last": keep, "w_ratio[0]": 0.95}
        | {"sgd_var": 2 * 2 * (7**2 + 3**2), "act_var": 0, "w_var": ((1 / q - 1) * squares).sum()}
        | {"flops_ratio_tmp": flops, "flops_ratio": flops}
    )
    again = scheme.adapt(lambda x: (model(x) * grad).sum(), [x, -x])
    assert (again["steps"], again["flops_ratio"]) == (10, pytest.approx((flops + again["flops_ratio_tmp"]) / 2))


def test_the_ratios_settle_where_the_budget_is():
    _, scheme, _, loss_fn = probed(act_var_tau=0.1, w_var_tau=0.1, s_update_step=0.03, w_ratio_mul=0.9)
    history = [scheme.adapt(loss_fn, iter(models.features, None)) for _ in range(30)][15:]
    assert 0 < scheme.act_ratio_sched[0] <= scheme.act_ratio_sched[1] < 1
    for name in ("act_var", "w_var"):
        assert 0.04 < np.median([logs[name] / logs["sgd_var"] for logs in history]) < 0.25


def test_the_ratios_stay_in_range():
    _, scheme, batches, loss_fn = probed(act_var_tau=1e30, w_var_tau=1e30, s_update_step=0.5, w_ratio_mul=1e-200)
    for _ in range(3):
        scheme.adapt(loss_fn, batches)
    assert all(0 < each <= 1 for each in (scheme.s, *scheme.act_ratio_sched, *scheme.w_ratio_list))


def test_the_passes_of_a_batch_share_their_dropout_masks():
    _, scheme, batches, loss_fn = probed(models.Stack(Noisy))
    logs = scheme.adapt(loss_fn, [batches[0]] * 2)
    assert logs["act_var"] == 0 < logs["sgd_var"]


def test_a_probe_by_hand_is_the_same():
    model, scheme, batches, loss_fn = probed()
    scheme.set_ratios(act=0.5, weight=0.5)
    start, logs, adapted = scheme.state_dict(), scheme.adapt(loss_fn, batches), scheme.state_dict()
    scheme.load_state_dict(start)
    scheme.cal_var = True
    for x in batches:
        for scheme.sample in (False, True, True):
            model.zero_grad()
            loss_fn(x).backward()
    scheme.calculate()
    assert scheme.update() == (logs["sgd_var"], logs["act_var"], logs["w_var"])
    scheme.reset()
    assert (scheme.act_ratio_sched, scheme.w_ratio_list) == (adapted["act_ratio_sched"], adapted["w_ratio_list"])


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_probe_leaves_no_trace(reentrant):
    def run(probe):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        call = {} if reentrant is None else {"call": lambda block, x: checkpoint(block, x, use_reentrant=reentrant)}
        model, scheme, batches, loss_fn = probed(models.Stack(Noisy, **call))
        outside = nn.BatchNorm1d(models.TOKENS)
        scheme.set_ratios(act=0.5, weight=0.5)
        loss_fn(outside(batches[0])).backward()
        if probe:
            scheme.adapt(lambda x: loss_fn(outside(x)), (models.features() for _ in range(2)))
            assert scheme.s < 1 or scheme.act_ratio_sched != [0.5, 0.5]
            scheme.set_ratios(act=0.5, weight=0.5)
        loss_fn(outside(batches[1])).backward()
        grads = [each.grad for each in (*model.parameters(), *outside.parameters())]
        generators = torch.get_rng_state(), scheme.generator.get_state(), random.random(), np.random.rand()
        return grads, model.state_dict(), outside.state_dict(), generators

    torch.testing.assert_close(run(probe=True), run(probe=False), rtol=0, atol=0)


def test_a_probe_leaves_no_trace_in_a_rotary_embedding_that_grows():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, loss = models.llama(max_position_embeddings=4, rope_parameters=rope)
    before, ids = loss(), torch.randint(models.VOCABULARY, (2, 3, 12))
    altopt.vcas.apply(model).adapt(lambda ids: model(input_ids=ids, labels=ids).loss, ids)
    assert model.model.rotary_emb.max_seq_len_cached == models.TOKENS
    assert torch.equal(loss(), before)


def test_a_probe_runs_no_hook_of_a_parameter():
    model, scheme, batches, loss_fn = probed()
    calls = []
    for each in model.parameters():
        each.register_hook(calls.append)
        each.register_post_accumulate_grad_hook(calls.append)
    assert scheme.adapt(loss_fn, batches)["sgd_var"] > 0
    assert not calls


def test_checkpointing_does_not_change_what_a_probe_finds():
    logs = []
    for wrap in (lambda *pair: pair, models.checkpointed):
        torch.manual_seed(0)
        model, _ = wrap(*models.with_lora(*models.llama()))
        scheme = altopt.vcas.apply(model, VcasSampleArguments(param_sample_ratio=0.5))
        scheme.set_ratios(act=0.5, weight=0.5)
        batches = [models.padded_batch()[0] for _ in range(2)]
        logs.append(scheme.adapt(lambda ids, model=model: model(input_ids=ids, labels=ids).loss, batches))
    assert logs[0] == pytest.approx(logs[1], rel=1e-3)
    assert min(logs[0]["act_var"], logs[0]["w_var"]) > 0


def test_loss_scale_changes_nothing():
    _, scheme, batches, loss_fn = probed()
    scheme.set_ratios(act=0.5, weight=0.5)
    start, logs = scheme.state_dict(), scheme.adapt(loss_fn, batches)
    scheme.load_state_dict(start)
    assert scheme.adapt(loss_fn, batches, loss_scale=1024.0) == pytest.approx(logs)


def test_gradients_that_say_nothing_leave_the_samples_ratios():
    _, scheme, batches, loss_fn = probed()
    scheme.set_ratios(act=0.5, weight=0.5)
    with pytest.warns(altopt.AltoptWarning, match="not finite"):
        scheme.adapt(lambda x: loss_fn(x) * float("inf"), batches)
    assert (scheme.s, scheme.w_ratio_list) == (1, [0.5] * 4)
    assert scheme.adapt(lambda x: loss_fn(x) * 0, batches)["sgd_var"] == 0
    assert scheme.act_ratio_sched == [0.5, 0.5]


def test_a_failed_probe_changes_nothing():
    _, scheme, batches, loss_fn = probed()
    before = scheme.state_dict()
    with pytest.raises(ValueError, match="needs cal_var_m = 2 batches, and got 1"):
        scheme.adapt(loss_fn, batches[:1])
    with pytest.raises(ValueError, match="scalar tensor"):
        scheme.adapt(lambda x: loss_fn(x).item(), batches)
    assert (scheme.cal_var, scheme.sample) == (False, True)
    assert str(scheme.state_dict()) == str(before)


def test_a_saved_scheme_resumes_bit_for_bit():
    model = models.Stack()
    twin = copy.deepcopy(model)
    _, scheme, batches, loss_fn = probed(model, s_update_step=0.3)
    scheme.adapt(loss_fn, batches)
    loss_fn(batches[0]).backward()
    torch.save(scheme.state_dict(), file := io.BytesIO())
    resumed = altopt.vcas.apply(twin, scheme.args, seed=99)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed.adapt(lambda x: twin(x).square().mean(), batches) == scheme.adapt(loss_fn, batches)
    grads = [gradient(each, lambda each=each: each(batches[0]).sum()) for each in (model, twin)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)
