"""The low-rank backward pass trains as ordinary GaLore does, in every kind of loop."""

import copy
import functools
import logging
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import altopt
from altopt.low_rank.gradient import LowRankGradient
from tests.low_rank.models import both_ways, galore, language_model, loss_of, run, tokens
from tests.networks import Network, batch, make_optimizer, movement, weights
from tests.training import assert_identical, gradient, relative_error, through_a_file

seven_steps = functools.partial(run, steps=7)


class Shapes(TorchDispatchMode):
    """Those of the new tensors that have values."""

    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.made |= {tuple(each.shape) for each in tree_leaves(result) if type(each) is torch.Tensor}
        return result


def after_one_ordinary_step(model, optimizer):
    """Both ways then share their first bases, whatever the micro-batches."""
    twin = language_model(tied=model.config.tie_word_embeddings)
    twin_optimizer = galore(twin, gap=9)
    run(twin, twin_optimizer, 1)
    model.load_state_dict(twin.state_dict())
    optimizer.load_state_dict(through_a_file(twin_optimizer.state_dict()))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma"])
@pytest.mark.parametrize("proj_type", ["std", "reverse_std", "left", "right", "full"])
def test_it_is_ordinary_galore_across_refreshes(family, proj_type):
    # Off the diagonal, a two-sided projection of the refresh's own gradient is rounding, which Adam would scale up.
    optimizer = functools.partial(galore, proj_type=proj_type, options={"eps": 1e-4 if proj_type == "full" else 1e-6})
    assert relative_error(*both_ways(seven_steps, functools.partial(language_model, family), optimizer)) < 1e-3


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"refresh": "svd"}, 1e-3),
        ({"embeddings": "fp32"}, 1e-3),
        ({"options": {"maximize": True}}, 1e-3),
        ({"kind": altopt.AdamW8bit, "options": {"percentile_clipping": 50}}, 1e-3),
        ({"kind": altopt.AdamW8bit, "options": {"min_8bit_size": 32}}, 0.03),
    ],
)
def test_the_optimizers_options_apply(keys, tolerance):
    assert relative_error(*both_ways(seven_steps, make_optimizer=functools.partial(galore, **keys))) < tolerance


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_micro_batches_and_tied_uses_add_up(tied, set_to_none):
    def train(model, optimizer):
        after_one_ordinary_step(model, optimizer)
        return run(model, optimizer, range(1, 6), parts=3, set_to_none=set_to_none)

    assert relative_error(*both_ways(train, functools.partial(language_model, tied=tied))) < 1e-3


def test_gradients_that_are_zeroed_in_place_do_not_hide_a_refresh():
    assert relative_error(*both_ways(functools.partial(seven_steps, set_to_none=False))) < 1e-3


def test_gradients_that_are_never_zeroed_keep_adding_up():
    def train(model, optimizer):
        model.zero_grad = lambda _: None
        return run(model, optimizer, 3)

    assert relative_error(*both_ways(train)) < 1e-3


def test_several_forward_passes_share_one_backward_pass():
    def train(model, optimizer):
        after_one_ordinary_step(model, optimizer)
        return run(model, optimizer, range(1, 4), loss=lambda model, ids: sum(loss_of(model, x) for x in ids.chunk(3)))

    assert relative_error(*both_ways(train)) < 1e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    def make_model():
        model = language_model()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert relative_error(both_ways(seven_steps, make_model)[0], both_ways(seven_steps)[1]) < 1e-3


def test_checkpointing_recomputes_no_more_than_it_does_without():
    def products_recomputed(model, optimizer):
        run(model, optimizer, 1)
        counts = []
        for _ in range(2):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as seen:
                loss_of(model, tokens(1)).backward()
            # A product that checkpointing cuts short has an event too, but no result.
            counts.append(sum(event.name == "aten::mm" and event.cpu_memory_usage > 0 for event in seen.events()))
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return counts[1] - counts[0]

    assert both_ways(products_recomputed) == [12, 12]


@pytest.mark.parametrize("precision", ["autocast", "bf16"])
def test_the_gradient_in_bf16_is_the_projection_of_the_ordinary_one(precision):
    model = language_model(tied=True).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    optimizer = galore(model)
    run(model, optimizer, 1)

    def projections():
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            loss_of(model, tokens(1)).backward()
        states = [(param.grad.float(), optimizer.state[param]) for param in model.parameters() if param.ndim == 2]
        return [
            grad @ state["right_basis"] if "right_basis" in state else grad.T @ state["left_basis"]
            for grad, state in states
        ]

    expected = projections()
    with altopt.low_rank_backward(model, optimizer):
        assert relative_error(projections(), expected) < 0.02
        assert all(moved.any() for moved in run(model, optimizer, range(2, 6)) if moved.ndim == 2)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma"])
def test_a_steady_pass_forms_no_whole_gradient(family):
    def whole_ones(model, optimizer):
        run(model, optimizer, 1)
        with Shapes() as seen:
            loss_of(model, tokens(1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        shapes = {tuple(param.shape) for group in optimizer.param_groups[1:] for param in group["params"]}
        return seen.made & {either for shape in shapes for either in (shape, shape[::-1])}

    ours, ordinary = both_ways(whole_ones, functools.partial(language_model, family, tied=True))
    assert ordinary
    assert not ours


@pytest.mark.parametrize("use", ["embedding", "head"])
@pytest.mark.parametrize("width", [64, 160], ids=["by its Gram matrix", "by iteration"])
def test_a_vocabulary_is_refreshed_without_being_formed(use, width):
    height = (1 << 22) // width + 1

    def make_model():
        torch.manual_seed(0)
        return nn.Embedding(height, width, padding_idx=5) if use == "embedding" else nn.Linear(width, height, False)

    def train(model, optimizer):
        before, sizes = weights(model), 0.8 ** torch.arange(width)
        with Shapes() as seen:
            for step in range(3):
                generator = torch.Generator().manual_seed(step)
                x = torch.randn(40, width, generator=generator) * sizes
                ids = torch.randint(20, (40,), generator=generator) ** 3 + 5
                loss = (model(ids) * x).sum() if use == "embedding" else nn.functional.cross_entropy(model(x), ids)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return movement(weights(model), before), (height, width) in seen.made

    def make_optimizer(model):
        return altopt.GaLoreAdamW([{"params": [model.weight], "rank": 4, "update_proj_gap": 2}])

    (ours, was_formed), (ordinary, is_formed_otherwise) = both_ways(train, make_model, make_optimizer)
    assert relative_error(ours, ordinary) < 1e-3
    assert is_formed_otherwise
    assert not was_formed


@pytest.mark.parametrize("proj_type", ["std", "reverse_std", "full"])
def test_a_refresh_on_few_tokens_forms_no_gradient_and_is_ordinary_galores(proj_type):
    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(600, 900), nn.Tanh(), nn.Linear(900, 600))

    def make_optimizer(model):
        return galore(model, gap=2, proj_type=proj_type, target_modules=["0", "2"], options={"eps": 1e-3})

    def train(model, optimizer):
        before = weights(model)
        with Shapes() as seen:
            for step in range(5):
                (model(10 * gradient((24, 600), step)) * gradient((24, 600), step, 1)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return movement(weights(model), before), seen.made & {(600, 900), (900, 600)}

    (ours, formed), (ordinary, formed_otherwise) = both_ways(train, make_model, make_optimizer)
    assert relative_error(ours, ordinary) < 1e-3
    assert formed_otherwise
    assert not formed


def test_a_use_that_cannot_be_intercepted_is_projected_and_logged_once(caplog):
    def fused_head(model, ids):
        logits = model.model(ids[:, :-1]).last_hidden_state @ model.lm_head.weight.T
        return nn.functional.cross_entropy(logits.mT, ids[:, 1:])

    def train(model, optimizer):
        after_one_ordinary_step(model, optimizer)
        return run(model, optimizer, range(1, 5), parts=2, loss=fused_head)

    for tied in (False, True):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "altopt"):
            assert relative_error(*both_ways(train, functools.partial(language_model, tied=tied))) < 1e-3
        assert ["whole gradient is formed" in record.message for record in caplog.records] == [True]
    assert relative_error(*both_ways(functools.partial(seven_steps, loss=fused_head))) < 1e-3


def test_experts_with_a_product_of_their_own_are_projected_as_their_gradient_arrives():
    def train(model, optimizer):
        for step in range(6):
            optimizer.zero_grad()
            model(batch(step)).backward()
            optimizer.step()
        return movement(weights(model)), [
            type(each.grad) for each in (model.blocks[0].experts, model.blocks[0].up.weight)
        ]

    (ours, kinds), (ordinary, _) = both_ways(train, Network, lambda model: make_optimizer(model, "galore"))
    assert relative_error(ours, ordinary) < 1e-3
    assert kinds == [LowRankGradient] * 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_trains_alike_in_one_graph(backend):
    def make_model():
        torch.manual_seed(0)
        layers = {"wte": nn.Embedding(61, 12), "up": nn.Linear(12, 20), "act": nn.Tanh(), "lm_head": nn.Linear(20, 61)}
        return nn.Sequential(OrderedDict(layers))

    def train(model, optimizer):
        torch.compiler.reset()
        forward = torch.compile(model, backend=backend, fullgraph=True) if "forward" in vars(model.up) else model
        moved = run(model, optimizer, 5, loss=lambda _, ids: nn.functional.cross_entropy(forward(ids).mT, ids))
        forward(tokens(0)).sum().backward()
        return moved, type(model.up.weight.grad)

    (ours, kind), (ordinary, _) = both_ways(train, make_model)
    assert relative_error(ours, ordinary) < 1e-3
    assert kind is LowRankGradient


def test_a_compiled_checkpointed_llama_trains_alike():
    def train(model, optimizer):
        torch.compiler.reset()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return run(
            torch.compile(model, backend="aot_eager") if "forward" in vars(model.lm_head) else model, optimizer, 4
        )

    assert relative_error(*both_ways(train)) < 1e-3


@pytest.mark.parametrize("resumes_with_it", [True, False])
def test_a_run_resumes_with_or_without_it(resumes_with_it):
    model = language_model()
    optimizer = galore(model, altopt.AdamW8bit, options={"min_8bit_size": 32 if resumes_with_it else 4096})
    with altopt.low_rank_backward(model, optimizer):
        run(model, optimizer, 2)
        twin, saved = copy.deepcopy(model), through_a_file(optimizer.state_dict())
        expected = run(model, optimizer, range(2, 6))
    optimizer = galore(twin, altopt.AdamW8bit, options={"min_8bit_size": 32 if resumes_with_it else 4096})
    optimizer.load_state_dict(saved)
    if resumes_with_it:
        altopt.low_rank_backward(twin, optimizer)
        assert_identical(run(twin, optimizer, range(2, 6)), expected)
    else:
        assert relative_error(run(twin, optimizer, range(2, 6)), expected) < 1e-3
