"""Muon inside a projection."""

import functools

import pytest
import torch

import altopt
from altopt.muon import tables
from tests.distributed.ranks import run_ranks
from tests.distributed.test_galore import sharded
from tests.low_rank.models import both_ways, galore, language_model, run
from tests.low_rank.test_ranks import assert_follows, trajectory
from tests.networks import movement, weights
from tests.training import assert_finite, gradient, parameters, relative_error, train
from tests.variants import each_backend

RANK, RATE, DECAY, SCALE, MOMENTUM = 6, 1e-2, 0.3, 2.0, 0.9


def projected(params, rank=RANK, keys=None, **options):
    group = {"params": params, "rank": rank, "update_proj_gap": 3, "scale": SCALE, **(keys or {})}
    return altopt.Muon([group], **{"lr": RATE, "weight_decay": DECAY, "momentum": MOMENTUM, **options})


def by_the_formula(weight, grads, nesterov):
    """For a tall matrix, in fp64, with the exact bases and the exact polar factor."""
    weight, basis = weight.double(), torch.zeros(weight.shape[1], RANK, dtype=torch.float64)
    momentum = weight @ basis
    for step, grad in enumerate(each.double() for each in grads):
        if step % 3 == 0:
            old, basis = basis, torch.linalg.svd(grad, full_matrices=False).Vh[:RANK].T
            momentum = momentum @ old.T @ basis
        momentum = MOMENTUM * momentum + grad @ basis
        left, _, right = torch.linalg.svd(grad @ basis + MOMENTUM * momentum if nesterov else momentum, False)
        weight = weight * (1 - RATE * DECAY) - RATE * SCALE * 0.2 * len(weight) ** 0.5 * left @ right @ basis.T
    return weight


@each_backend
@pytest.mark.parametrize("nesterov", [True, False])
def test_the_step_follows_the_formula_across_refreshes_on_either_side_and_for_each_expert(variant, nesterov):
    params = parameters((40, 24), (40, 24), (20, 50), (2, 30, 16), device=variant.device)
    start = [param.detach().cpu().clone() for param in params]
    moved = train(projected(params, state_bits=32, nesterov=nesterov, backend=variant.name), 7)
    for position, (before, found) in enumerate(zip(start, moved, strict=True)):
        grads = torch.stack([gradient(before.shape, step, position) for step in range(7)])
        if before.shape[-2] < before.shape[-1]:
            before, found, grads = before.mT, found.mT, grads.mT
        for expert in range(len(before)) if before.ndim == 3 else [...]:
            expected = by_the_formula(before[expert], grads[:, expert], nesterov) - before[expert]
            assert relative_error([found[expert]], [expected]) < 1e-3


def test_the_automatic_scale_grows_with_the_fourth_root_of_the_short_side_over_the_rank():
    auto, by_hand = (train(projected(parameters((100, 64)), 4, {"scale": scale}), 2) for scale in ("auto", 9))
    assert relative_error(auto, by_hand) < 1e-5


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.08), (4, 0.4)])
def test_coded_momentum_follows_fp32_across_refreshes(bits, tolerance):
    found, exact = (train(projected(parameters((256, 64), (64, 96)), 8, state_bits=each), 7) for each in (bits, 32))
    assert 0 < relative_error(found, exact) < tolerance


def sizes_of_the_last_step(grads, dtype=torch.float32, **options):
    """The update's singular values, where a whole step's are 1. A random gradient gives the basis."""
    (weight,) = parameters((300, 100), dtype=dtype, size=0)
    optimizer = projected([weight], 32, {"update_proj_gap": 1000, "scale": 1}, weight_decay=0, **options)
    for grad in [torch.randn(300, 100) * 1e-4 * grads[0].abs().max(), *grads]:
        weight.data.zero_()
        weight.grad = grad.to(dtype)
        optimizer.step()
        assert_finite(optimizer)
    return torch.linalg.svdvals(weight.detach().float()) / (RATE * 0.2 * 300**0.5)


@pytest.mark.parametrize("bits", [32, 8, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("momentum", [0.9, 0.95])
@pytest.mark.parametrize("directions", [1, 5])
def test_rounding_beside_a_few_directions_does_not_become_a_whole_step(bits, dtype, momentum, directions):
    grad = torch.randn(300, directions) @ torch.randn(directions, 100)
    sizes = sizes_of_the_last_step(
        [grad * (1 + step % 3) for step in range(40)], dtype, state_bits=bits, momentum=momentum
    )
    assert 0.75 < sizes[directions - 1] <= sizes[0] < 1.02
    assert sizes[directions] < 0.4


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize(("size", "eps", "moves"), [(1e-30, 1e-7, 0), (1e-30, 0, 1), (1e18, 1e-7, 1), (1e30, 1e-7, 0)])
def test_extreme_gradients_leave_finite_weights_and_no_noise(size, eps, moves):
    """A gradient far below `eps` fades, and one whose squares overflow is skipped."""
    grad = torch.outer(torch.rand(300) + 0.1, torch.rand(100) + 0.1) * size
    (weight,) = parameters((300, 100), size=0)
    optimizer = projected([weight], 32, {"scale": 1}, eps=eps)
    weight.grad = grad / 100
    optimizer.step()
    assert_finite(optimizer)
    first, second = (torch.linalg.svdvals(weight.detach()) / (RATE * 0.2 * 300**0.5))[:2]
    assert first == pytest.approx(moves, abs=0.05)
    assert second < 0.05


def test_a_matrix_whose_gradient_is_zero_does_not_move_on():
    stack, matrix = params = parameters((3, 30, 16), (30, 16))
    optimizer = projected(params, weight_decay=0)
    train(optimizer, 2)
    for _ in range(3):  # The second of these is a refresh.
        before = [param.detach().clone() for param in params]
        stack.grad[1], matrix.grad = 0, torch.zeros_like(matrix)
        optimizer.step()
        assert (stack != before[0]).flatten(1).any(dim=1).tolist() == [True, False, True]
        assert torch.equal(matrix, before[1])


def test_a_group_without_muon_gets_galores_own_step_until_a_refresh():
    group = {"rank": 4, "update_proj_gap": 3, "lr": RATE, "weight_decay": DECAY}
    ours = altopt.Muon([{"params": parameters((2000, 24)), "use_muon": False, **group}])
    assert (
        relative_error(train(ours, 3), train(altopt.AdamW8bit([{"params": parameters((2000, 24)), **group}]), 3)) == 0
    )


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("stack", [(), (2,)])
def test_a_rare_row_keeps_its_direction_and_its_pace_through_a_refresh(bits, stack, monkeypatch):
    """The other rows turn the basis within one subspace. GaLore's own moments would send the row elsewhere."""
    monkeypatch.setattr(tables, "_SMALLEST_SLAB", 1)
    torch.manual_seed(0)
    subspace, (table,) = torch.linalg.qr(torch.randn(24, RANK)).Q.T, parameters((*stack, 1000, 24), size=0)
    optimizer = projected([table], keys={"use_muon": False, "update_proj_gap": 2}, state_bits=bits, weight_decay=0)
    moves = []
    for step in range(3):
        turned = torch.linalg.qr(torch.randn(*stack, RANK, RANK)).Q @ subspace
        table.grad = torch.randn(*stack, 1000, RANK) * 2.0 ** -torch.arange(RANK) @ turned
        if step:
            table.grad[..., ::10, :] = 0
        else:
            once = table.grad[..., ::10, :].clone()
        table.data.zero_()
        optimizer.step()
        moves.append(-table.detach()[..., ::10, :].clone())
    assert torch.cosine_similarity(moves[2], once, dim=-1).min() > 0.3
    assert moves[2].norm(dim=-1).max() < moves[0].norm(dim=-1).max()
    state = optimizer.state[table]
    if bits == 32:
        assert relative_error([(state["exp_avg"] @ state["right_basis"].mT)[..., ::10, :]], [0.081 * once]) < 1e-3


@pytest.mark.parametrize(
    "key",
    [
        {"residual": True},
        {"proj_type": "full"},
        {"ns_steps": 3},
        {"is_paged": True, "use_muon": False},
        {"ns_dtype": "bfloat16"},
        {"adjust_lr_fn": "original"},
    ],
    ids=str,
)
def test_what_a_projection_would_ignore_is_refused(key):
    with pytest.raises(ValueError, match=f"Muon does not offer {next(iter(key))}=.* with a rank"):
        projected(parameters((8, 8)), keys=key)


def test_another_rank_or_none_is_refused_at_load():
    train(saved := projected(parameters((30, 16))), 1)
    for other in (projected(parameters((30, 16)), 4), altopt.Muon(parameters((30, 16)))):
        with pytest.raises(ValueError, match="saved with rank=6"):
            other.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_low_rank_pass_changes_nothing_also_with_tied_tables(family):
    optimizer = functools.partial(galore, kind=altopt.Muon, options={"state_bits": 32})
    model = functools.partial(language_model, family, tied=True)
    assert relative_error(*both_ways(functools.partial(run, steps=7), model, optimizer)) < 1e-3


@pytest.mark.parametrize(("mode", "world"), [("ddp", 2), ("fsdp", 3)])
def test_ranks_agree_and_follow_one_process(mode, world):
    setup = {"kind": altopt.Muon, "options": {"state_bits": 32}, "tied": True}
    assert_follows(run_ranks(world, trajectory, mode, setup), trajectory("ordinary", setup), tied=True)


SHAPES = [(50, 24), (50, 24), (20, 70), (2, 30, 16), (2, 40)]


def on_whole_gradients(bits, use_muon, place=torch.clone):
    params = [torch.nn.Parameter(place(param.detach())) for param in parameters(*SHAPES)]
    optimizer = projected(params, 2, {"use_muon": use_muon, "min_8bit_size": 0}, state_bits=bits)
    for step in range(5):
        for position, param in enumerate(params):
            param.grad = place(gradient(param.shape, step, position))
        optimizer.step()
    return weights(torch.nn.ParameterList(params))


@pytest.mark.parametrize(
    ("bits", "use_muon", "tolerance"), [(32, True, 1e-3), (8, True, 0.05), (4, True, 0.2), (8, False, 0.05)]
)
def test_shards_that_cut_blocks_or_are_empty_follow_one_process(bits, use_muon, tolerance):
    start = [param.detach() for param in parameters(*SHAPES)]
    found, expected = run_ranks(3, on_whole_gradients, bits, use_muon, sharded)[0], on_whole_gradients(bits, use_muon)
    assert relative_error(movement(found, start), movement(expected, start)) < tolerance
