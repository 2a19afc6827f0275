"""A layer under the low-rank pass keeps autograd's rules as torch's own does, and costs the host little."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import altopt
from altopt.low_rank import products
from altopt.low_rank.gradient import projection_of
from tests import fake_gpu
from tests.low_rank.models import both_ways, galore, language_model, loss_of, run, tokens
from tests.training import relative_error


def layers():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(12, 12) for _ in range(3))


def at_full_rank(model):
    """The projection then loses nothing, so a gradient can be held against torch's."""
    return altopt.GaLoreAdamW([{"params": model.parameters(), "rank": 12}])


def gradients(model):
    return [torch.zeros(1) if param.grad is None else param.grad.clone() for param in model.parameters()]


@pytest.mark.parametrize("way", ["eager", "checkpointed", "compiled"])
def test_under_autocast_an_input_may_be_changed_in_place(way):
    def train(model, _):
        def block(x):
            x = 2 * x.tanh()
            x += model[0](x)
            return x + model[2](model[1](x.relu()))

        torch.compiler.reset()
        call = {"checkpointed": lambda x: checkpoint(block, x, use_reentrant=False), "eager": block}.get(way)
        with torch.autocast("cpu", torch.bfloat16):
            output = (call or torch.compile(block, backend="eager"))(torch.randn(40, 12))
        output.square().mean().backward()
        return gradients(model)

    assert relative_error(*both_ways(train, layers, at_full_rank)) < 0.01


def test_an_input_that_is_changed_in_place_without_autocast_is_an_error_as_in_torch():
    def train(model, _):
        x = torch.randn(4, 12)
        output = model[0](x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()

    both_ways(train, layers, at_full_rank)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", ["freeze", "hook"])
def test_a_weight_may_be_frozen_or_hooked_between_the_passes(change, compiled):
    def train(model, _):
        torch.compiler.reset()
        chain = nn.Sequential(*model)
        loss = (torch.compile(chain, backend="aot_eager") if compiled else chain)(torch.randn(40, 12)).square().sum()
        if change == "freeze":
            model[1].requires_grad_(False)
        else:
            model[1].weight.register_hook(lambda grad: None if grad is None else -grad)
        loss.backward()
        return gradients(model)

    if compiled and change == "hook":
        with pytest.raises(RuntimeError, match="a hook that came after the forward pass"):
            both_ways(train, layers, at_full_rank)
    else:
        assert relative_error(*both_ways(train, layers, at_full_rank)) < 1e-5


def test_a_layer_is_one_node_of_the_graph():
    optimizer = at_full_rank(model := layers())
    with altopt.low_rank_backward(model, optimizer):
        output = model[0](inputs := torch.randn(2, 5, 12, requires_grad=True))
    assert [node.variable for node, _ in output.grad_fn.next_functions] == [inputs, model[0].weight, model[0].bias]


def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    graphs = []

    def train(model, optimizer):
        torch.compiler.reset()
        graphs.append(0)

        def counting(graph, _):
            graphs[-1] += 1
            return graph

        for block in model.model.layers:
            block.compile(backend=counting, fullgraph=True)
        return run(model, optimizer, 4)

    assert relative_error(*both_ways(train)) < 1e-3
    assert graphs == [1, 1]


def test_an_eager_forward_pass_may_end_in_a_compiled_backward_pass():
    def train(model, optimizer):
        torch.compiler.reset()
        run(model, optimizer, 1)
        torch.compile(lambda loss: loss.backward(), backend="eager")(loss_of(model, tokens(1)))
        return run(model, optimizer, range(2, 4))

    assert relative_error(*both_ways(train)) < 1e-3


def test_groups_may_be_reordered():
    def train(model, optimizer):
        run(model, optimizer, 1)
        optimizer.param_groups.reverse()
        return run(model, optimizer, range(1, 5))

    assert relative_error(*both_ways(train)) < 1e-3


@pytest.mark.parametrize("proj_type", ["left", "right"])
def test_a_table_may_be_resized_before_its_first_step_and_not_after(proj_type):
    model = language_model(tied=True)
    optimizer = galore(model)
    optimizer.param_groups[-1]["proj_type"] = proj_type
    altopt.low_rank_backward(model, optimizer)
    model.resize_token_embeddings(70, mean_resizing=False)
    assert run(model, optimizer, 2)[0].shape == (70, 24)
    model.resize_token_embeddings(80, mean_resizing=False)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"embed_tokens.*(was resized|If its shape or options changed)"):
        run(model, optimizer, 1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.gpu(fake="it counts launches")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_clipping_and_unscaling_take_a_few_launches_however_many_weights(dtype):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(60))).to("cpu", dtype)
    optimizer = altopt.prepare(model, 1e-3, rank=4)
    model.cuda()(torch.randn(4, 16, device="cuda", dtype=dtype)).sum().backward()
    assert projection_of(model[0].weight.grad)
    with fake_gpu.counting() as counts:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert (counts.syncs, counts.launches <= 20) == (0, True)
    if dtype is torch.float32:
        (scaler := torch.amp.GradScaler()).scale(torch.ones((), device="cuda"))
        with fake_gpu.counting() as counts:
            scaler.unscale_(optimizer)
        assert counts.launches <= 20


def test_selective_checkpointing_notices_a_change_to_a_product_that_it_keeps():
    def train(model, _):
        def block(x):
            hidden = model[0](x)
            hidden += x
            return model[1](hidden.tanh())

        kept = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        with pytest.raises(RuntimeError, match="has been mutated"):
            checkpoint(block, torch.randn(4, 12), use_reentrant=False, context_fn=kept).sum().backward()

    both_ways(train, layers, at_full_rank)


def test_an_error_ends_the_pass_without_forming_a_whole_gradient():
    def interrupted():
        with altopt.low_rank_backward(model, galore(model)):
            loss_of(model, tokens(0)).backward()
            raise InterruptedError

    model = language_model()
    with pytest.raises(InterruptedError):
        interrupted()
    assert all(param.grad is None for param in model.parameters() if param.ndim == 2)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("live", [0, 5])
def test_rows_without_a_gradient_cost_no_product_and_change_no_update(bits, live, monkeypatch):
    def run():
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64)), torch.randn(4, 16, 64)
        options = {"rank": 4, "weight_bits": bits, "target_modules": ["0", "2"], "method": "galore_adamw", "eps": 1e-3}
        optimizer, start = altopt.prepare(model, 1e-2, **options), [each.clone() for each in model.parameters()]
        for length in (5, live):
            loss = model(x.requires_grad_())[:, :length].sin().sum()
            with FlopCounterMode(display=False) as counter:
                loss.backward()
            optimizer.step(), optimizer.zero_grad()
        moves = [each.detach() - old for each, old in zip(model.parameters(), start, strict=True)]
        return counter.get_total_flops(), [x.grad, *moves]

    flops, results = run()
    monkeypatch.setattr(products, "is_worth_packing", lambda *_: False)
    all_flops, wanted = run()
    torch.testing.assert_close(results, wanted, rtol=1e-3, atol=1e-5)
    assert flops <= 1.1 * all_flops * live / 16  # A narrow weight adds its update otherwise for few rows.
    assert all_flops > 0
