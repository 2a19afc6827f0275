"""The scheme that adapts by itself."""

import copy
import functools
import logging
import math
import operator
import pickle

import pytest
import torch
import transformers
from torch import nn

import altopt.vcas
from altopt.kernels.backends import Backend
from altopt.kernels.sampling import spec as sampling
from altopt.vcas import VcasSampleArguments, VcasSampleScheme, curves, payoff
from tests.training import assert_identical, through_a_file
from tests.variants import each_backend
from tests.vcas import models
from tests.vcas.conftest import FREE
from tests.vcas.statistics import assert_unbiased, draws, gradient
from tests.vcas.test_cost import ProductCounter
from tests.vcas.test_trainer import LOGS, arguments, assert_same_weights, examples, new_model, probes
from tests.vcas.test_unbiased import CASES

LAVISH = VcasSampleArguments(act_var_tau=0.4, w_var_tau=0.4)


always_pays = pytest.mark.usefixtures("_sampling_is_free")


def uneven_loss(model, step, samples=48, tokens=12):
    """Samples and tokens matter unequally, and a third of the tokens are padding."""
    generator = torch.Generator().manual_seed(step)
    x, signs = (torch.randn(samples, tokens, width, generator=generator) for width in (models.WIDTH, 3))
    sizes = torch.randn(samples, 1, 1, generator=generator).exp() * (torch.arange(tokens) % 3)[:, None] ** 2
    device = next(model.parameters()).device
    return (model(x.to(device)) * (signs * sizes).to(device)).mean()


def run(model, steps, loss=uneven_loss):
    for step in steps:
        model.zero_grad()
        loss(model, step).backward()
    return [param.grad for param in model.parameters()]


def adaptive(args=None, device="cpu", **options):
    torch.manual_seed(0)
    model = models.Stack(call=operator.call).to(device)
    return model, altopt.vcas.apply(model, args, adaptive=True, seed=0, **options)


@pytest.mark.parametrize("zeros", [0, 70])
def test_the_curves_are_those_of_the_real_draws_probabilities(zeros):
    scores = torch.randn(2, 100).exp().index_fill_(1, torch.arange(zeros), 0)
    table = curves.curves_of(1e-12 * scores, torch.tensor([100.0, 50.0]), torch.ones(2))
    for row, own, size in zip(table, scores, (100, 50), strict=True):
        assert row[curves.LIVE].item() == pytest.approx(min(1, (100 - zeros) / size))
        for at in range(curves.RATIOS):
            p = sampling.draw(Backend("reference"), own, (100 - zeros) * (at + 1) / curves.RATIOS, 0).probabilities
            added = torch.where(p > 0, (1 / p - 1) * own**2, 0).sum() / own.square().sum()
            assert row[curves.VARIANCE][at].item() == pytest.approx(min(1, added.item()), abs=1e-4)
            assert row[curves.HELD][at].item() == pytest.approx(((p * own).sum() / own.sum()).item(), abs=1e-4)


@always_pays
@pytest.mark.parametrize("tau", [0.025, 0.1])
def test_it_samples_from_the_third_pass_and_spends_about_its_budget(tau, either_way):
    model, scheme = adaptive(VcasSampleArguments(act_var_tau=tau, w_var_tau=tau, cal_var_m=4, param_sample_ratio=1))
    run(model, range(2))
    assert max(scheme.act_ratio_sched + scheme.w_ratio_list) < 0.85
    run(model, range(2, 30))
    before, logs = scheme.state_dict(), scheme.logs()
    probed = [scheme.adapt(lambda step: uneven_loss(model, step), range(first, 999)) for first in range(100, 180, 4)]
    for key in ("act_var", "w_var"):
        assert tau / 3 < sum(each[key] for each in probed) / sum(each["sgd_var"] for each in probed) < 2 * tau
        assert tau / 2 < logs[key] / logs["sgd_var"] <= tau
    assert 0.8 < logs["s"] < 1
    assert 1 / 3 < logs["flops_ratio"] < 0.8
    assert_identical(scheme.state_dict(), before)


@always_pays
@each_backend
def test_every_backend_finds_the_same_ratios(variant):
    def ratios(device, backend):
        model, scheme = adaptive(device=device, backend=backend)
        run(model, range(2), lambda model, step: uneven_loss(model, step, samples=16, tokens=3))
        return scheme.act_ratio_sched + scheme.w_ratio_list

    assert ratios(variant.device, variant.name) == pytest.approx(ratios("cpu", "cpp"), abs=1 / curves.RATIOS)


@always_pays
@pytest.mark.parametrize(
    "case", ["bert", "gpt2", "llama-lora", "t5", "mixtral-router-loss", "frozen-below", "block-called-twice"]
)
def test_its_gradient_is_unbiased(case, either_way):
    model, loss = CASES[case]()
    exact = gradient(model, loss)
    altopt.vcas.apply(model, LAVISH, adaptive=True)
    for _ in range(2):
        gradient(model, loss)
    assert_unbiased(draws(model, loss, 64), exact)


@always_pays
@pytest.mark.parametrize("case", [name for name in CASES if name.startswith("checkpointed") and "t5" not in name])
def test_it_adapts_under_checkpointing(case):
    model, loss = CASES[case]()
    exact = gradient(model, loss)
    scheme = altopt.vcas.apply(model, LAVISH, adaptive=True)
    passes = [gradient(model, loss) for _ in range(31)][2:]
    assert scheme.state_dict()["probes"] == 8  # So each backward pass was counted once.
    assert_unbiased({name: torch.stack([each[name].flatten() for each in passes]).double() for name in exact}, exact)


@always_pays
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("factor", [math.inf, math.nan, 0.0])
def test_useless_passes_leave_the_ratios_alone(factor):
    model, scheme = adaptive()
    run(model, range(4))
    before = scheme.act_ratio_sched + scheme.w_ratio_list
    grads = run(model, range(9), lambda model, step: factor * uneven_loss(model, step))
    assert scheme.act_ratio_sched + scheme.w_ratio_list == before
    assert all(not grad.isfinite().all() if factor else not grad.any() for grad in grads)
    assert all(map(math.isfinite, scheme.logs().values()))


@always_pays
def test_batches_of_one_and_of_changing_shapes(either_way):
    model, scheme = adaptive()
    run(model, range(8), lambda model, step: uneven_loss(model, step, samples=1))
    assert scheme.act_ratio_sched == [1, 1]
    run(model, range(40), lambda model, step: uneven_loss(model, step, samples=1 + step * 7 % 31, tokens=2 + step % 9))
    assert all(0.2 < ratio < 1 for ratio in scheme.act_ratio_sched + scheme.w_ratio_list)
    assert all(grad.any() for grad in run(model, [0], lambda model, step: uneven_loss(model, step, samples=1)))


@always_pays
@pytest.mark.parametrize("stop", range(6))
def test_it_resumes_bit_for_bit_from_any_pass(stop):
    (model, scheme), (twin, resumed) = adaptive(), adaptive()
    run(model, range(stop))
    resumed.load_state_dict(through_a_file(scheme.state_dict()))
    copies = [twin, copy.deepcopy((model, scheme))[0], pickle.loads(pickle.dumps((scheme, model)))[1]]
    expected = run(model, range(stop, 11))
    for each in copies:
        assert_identical(run(each, range(stop, 11)), expected)
    assert_identical(resumed.state_dict(), scheme.state_dict())


@pytest.mark.parametrize("damage", [{"wait": -1}, {"table": torch.zeros(1)}, {"sent": "none"}, {"other": 0}], ids=str)
def test_a_damaged_controller_is_refused_and_changes_nothing(damage):
    _, scheme = adaptive()
    before = scheme.state_dict()
    with pytest.raises(ValueError, match="the saved"):
        scheme.load_state_dict(before | {"s": 0.5, "controller": before["controller"] | damage})
    assert_identical(scheme.state_dict(), before)


def test_small_blocks_run_exactly_and_it_says_so_once(caplog):
    torch.manual_seed(0)
    expected, (model, scheme) = run(models.Stack(), range(5)), adaptive()
    with caplog.at_level(logging.INFO, "altopt.vcas"):
        assert_identical(run(model, range(5)), expected)
    assert caplog.text.count("exactly") == 1
    assert scheme.logs()["flops_ratio"] == 1


@pytest.mark.parametrize(("padded", "device", "rows", "pays"), [
    (False, "cpu", 2000, False), (True, "cpu", 2000, True), (True, "cpu", 4, False), (True, "cuda", 2000, False),
])  # fmt: skip
def test_the_verdict_follows_from_shapes_and_ratios(padded, device, rows, pays):
    layers = [payoff.Layer(number, 768, 768, True, 1, *[0.5 if padded else 1] * 2) for number in range(6)]
    assert (rows >= payoff.verdict(layers, 1, torch.device(device)).least_tokens) == pays


def test_rows_without_a_label_or_a_gradient_cost_nothing_and_that_is_exact():
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    model, ids = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), torch.randint(512, (8, 64))
    labels = ids.masked_fill(torch.arange(64) > 16, -100)

    def counted():
        model.zero_grad()
        loss = model(ids, labels=labels).loss
        with ProductCounter() as counter:
            loss.backward()
        return counter.flops, [param.grad for param in model.parameters()]

    flops, exact = counted()
    scheme = altopt.vcas.apply(model, VcasSampleArguments(act_var_tau=0, w_var_tau=0), adaptive=True)
    *_, (fewer, grads) = (counted() for _ in range(3))
    assert fewer == flops / 4
    torch.testing.assert_close(grads, exact)
    scheme.remove()
    assert counted()[0] == flops


@always_pays
def test_batches_that_take_turns_are_all_measured():
    model, scheme = adaptive()
    run(model, range(24), lambda model, step: model(models.features(16, 16))[:, : 16 if step % 2 else 2].sum())
    lives = scheme.state_dict()["controller"]["table"][:, curves.LIVE].tolist()
    assert all(0.15 < live < 0.95 for live in lives[2:])  # One kind has 1/8, and the other 1.


@always_pays
def test_a_block_that_is_called_again_keeps_to_the_budget():
    def ratio(calls):
        torch.manual_seed(0)
        model = models.Stack(depth=1, call=lambda block, x: functools.reduce(lambda x, _: block(x), range(calls), x))
        scheme = altopt.vcas.apply(model, adaptive=True)
        run(model, range(40))
        return scheme.act_ratio_sched[0]

    assert ratio(4) == ratio(1) < 1


def test_the_logs_are_of_what_is_in_effect(monkeypatch):
    monkeypatch.setattr(payoff, "_CPU", FREE)
    model, scheme = adaptive()
    run(model, range(1))
    monkeypatch.setattr(payoff, "_CPU", FREE._replace(layer=1e9))
    run(model, range(1))
    logs = scheme.logs()
    assert logs["sgd_var"] > 0
    assert [logs[key] for key in ("s", "act_ratio_first", "w_ratio[0]", "act_var", "w_var")] == [1, 1, 1, 0, 0]


@always_pays
def test_a_compiled_model_stays_one_graph_and_exact(caplog):
    torch.manual_seed(0)
    expected, (model, _) = run(models.Stack(), range(3)), adaptive()
    model.call = lambda block, x: block(x)
    assert_identical(run(torch.compile(model, backend="eager", fullgraph=True), range(3)), expected)
    assert caplog.text.count("torch.compile") == 1


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_by_default_a_probe_takes_over_a_compiled_model():
    model = models.Stack()
    scheme, compiled = altopt.vcas.apply(model), torch.compile(model, backend="eager")
    run(compiled, [0])
    assert scheme.adapt(lambda step: uneven_loss(compiled, step), range(2))["sgd_var"] > 0


def trainer(folder, scheme=None, **options):
    args = arguments(folder, save_strategy="steps", save_steps=1, per_device_train_batch_size=8)
    return altopt.vcas.VcasTrainer(new_model(), scheme, args, train_dataset=examples(), **options)


@always_pays
def test_the_trainer_adapts_with_no_probe_logs_and_resumes(tmp_path):
    whole, passes = trainer(tmp_path), []
    whole.model.register_forward_hook(lambda *_: passes.append(1))
    whole.train()
    assert len(passes) == 7
    assert probes(whole)[-1].keys() >= LOGS
    assert probes(whole)[-1]["flops_ratio"] < 1
    resumed = trainer(tmp_path)
    resumed.train(str(tmp_path / "checkpoint-5"))
    assert_same_weights(resumed, whole)


def test_a_scheme_a_probe_dataset_or_their_checkpoint_selects_the_probes(tmp_path):
    assert not trainer(tmp_path, probe_dataset=examples()).sample_scheme.adaptive
    applied = altopt.vcas.apply(model := new_model())
    altopt.vcas.VcasTrainer(model, applied, arguments(tmp_path), train_dataset=examples(), probe_dataset=examples())
    assert not applied.adaptive
    with pytest.raises(ValueError, match="probe_dataset"):
        trainer(tmp_path, VcasSampleScheme(adaptive=True), probe_dataset=examples())
    whole = trainer(tmp_path, VcasSampleScheme(seed=42))
    whole.train()
    assert whole.sample_scheme.state_dict()["format_version"] == 1
    resumed = trainer(tmp_path)
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert not resumed.sample_scheme.adaptive
    assert_same_weights(resumed, whole)


def test_fixed_ratios_stay():
    model = nn.Sequential(models.Block(), models.Block())
    scheme = altopt.vcas.apply(model, adaptive=True)
    scheme.set_ratios(act=0.5, weight=0.25)
    run(model, range(5), lambda model, _: model(models.features()).sum())
    assert scheme.act_ratio_sched + scheme.w_ratio_list == [0.5] * 2 + [0.25] * 4
