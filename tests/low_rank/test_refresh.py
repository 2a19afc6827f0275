"""What a basis is found from in the backward pass, when, and at what cost."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import altopt
from altopt.low_rank import subspace
from altopt.low_rank.geometry import geometry_in
from altopt.low_rank.schedule import is_scheduled
from tests import fake_gpu
from tests.distributed.ranks import run_ranks
from tests.galore.test_refresh import captured_share, either_way  # noqa: F401
from tests.low_rank.models import both_ways, language_model, run
from tests.training import assert_finite, assert_identical, relative_error

WIDTH, RANK = 200, 16


def rows(count, seed):
    """Their energy falls with the column, in an order that only `seed // 100` changes."""
    sizes = 1 / (1 + torch.randperm(WIDTH, generator=torch.Generator().manual_seed(seed // 100)))
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed)) * sizes**0.7


def layer_and_optimizer(device="cpu"):
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Linear(WIDTH, 240, bias=False)).to(device)
    optimizer = altopt.Muon([{"params": layer.parameters(), "rank": RANK, "update_proj_gap": 100}], state_bits=32)
    altopt.low_rank_backward(layer, optimizer)
    return layer, optimizer


def step_on(layer, optimizer, *batches):
    """Returns the share of the best energy that the basis has, of the step's whole gradient."""
    whole = 0
    for inputs in batches:
        output_grads = torch.randn(len(inputs), 240, generator=torch.Generator().manual_seed(len(inputs)))
        layer(inputs).backward(output_grads)
        whole = whole + output_grads.T @ inputs
    optimizer.step()
    optimizer.zero_grad()
    return (
        captured_share(whole, next(iter(optimizer.state.values()))["right_basis"]) if whole.isfinite().all() else None
    )


@pytest.mark.parametrize(
    ("shape", "is_unformed"), [((32000, 4096), True), ((32000, 8192), True), ((28672, 8192), False)]
)
def test_a_small_vocabulary_of_a_wide_model_is_not_formed_for_a_refresh(shape, is_unformed):
    assert geometry_in({"rank": 64}, torch.empty(shape, device="meta")).is_vocabulary is is_unformed


def test_the_automatic_gap_grows_with_the_run_up_to_a_limit():
    steps = [step for step in range(3000) if is_scheduled(step, "auto")]
    gaps = torch.tensor(steps).diff()
    assert steps[:8] == [0, 5, 10, 15, 22, 33, 49, 73]
    assert (gaps.diff() >= 0).all()
    assert gaps[-5:].tolist() == [200] * 5


@pytest.mark.parametrize("gap", ["Auto", "5", 0, 2.5])
def test_any_other_word_is_refused(gap):
    with pytest.raises((ValueError, TypeError), match="update_proj_gap"):
        altopt.galore_param_groups(language_model(), 4, gap)


@pytest.mark.usefixtures("either_way")
def test_a_tied_weights_basis_counts_all_its_uses():
    """Ordinary GaLore takes it from the sum of the head's gradient and the embedding's."""
    assert relative_error(*both_ways(lambda *job: run(*job, steps=7), lambda: language_model(tied=True))) < 1e-3


def test_a_backward_pass_that_raises_leaves_no_held_use_behind():
    def after_a_failure(fails):
        model = language_model(tied=True)
        optimizer = altopt.prepare(model, 1e-3, rank=4)
        if fails:
            hook = model.model.norm.weight.register_hook(lambda _: 1 / 0)
            with hook, pytest.raises(ZeroDivisionError):
                run(model, optimizer, [9])
            model.zero_grad()
        return run(model, optimizer, 1)

    assert_identical(after_a_failure(True), after_a_failure(False))


@pytest.mark.usefixtures("either_way")
def test_the_basis_has_99_percent_of_the_energy_and_is_orthonormal():
    layer, optimizer = layer_and_optimizer()
    assert step_on(layer, optimizer, rows(300, 0)) > 0.99
    basis = optimizer.state[layer[0].weight]["right_basis"]
    torch.testing.assert_close(basis.T @ basis, torch.eye(RANK), atol=1e-5, rtol=0)


@pytest.mark.usefixtures("either_way")
def test_a_first_micro_batch_of_two_tokens_gives_way_to_the_next_in_the_same_step():
    found, (layer, optimizer) = layer_and_optimizer(), layer_and_optimizer()
    short, long = 3 * rows(2, 100), rows(300, 0)
    assert step_on(*found, short, long) > 0.99
    inputs, grads = [short, long], [torch.randn(n, 240, generator=torch.Generator().manual_seed(n)) for n in (2, 300)]
    start = layer[0].weight.detach().clone()
    layer(torch.cat(inputs)).backward(torch.cat(grads))
    optimizer.step()
    assert relative_error([found[0][0].weight.detach() - start], [layer[0].weight.detach() - start]) < 0.02


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("tokens", [0, 2])
def test_one_that_is_mostly_padding_does_not_outlast_the_next_step(tokens):
    layer, optimizer = layer_and_optimizer()
    step_on(layer, optimizer, nn.functional.pad(rows(tokens, 100), (0, 0, 0, 50)), rows(300, 0))
    assert step_on(layer, optimizer, rows(300, 1)) > 0.9
    assert optimizer.state[layer[0].weight]["waiting_count"] == 0


@pytest.mark.usefixtures("either_way")
def test_a_job_whose_every_micro_batch_has_few_labels_does_not_refresh_for_ever():
    layer, optimizer = layer_and_optimizer()
    for step in range(2):
        step_on(layer, optimizer, *(nn.functional.pad(rows(2, 100 + 2 * step + at), (0, 0, 0, 50)) for at in range(2)))
    assert optimizer.state[layer[0].weight]["waiting_count"] == 0


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e15])
def test_a_job_with_fewer_tokens_than_the_rank_keeps_its_schedule(size):
    layer, optimizer = layer_and_optimizer()
    assert step_on(layer, optimizer, rows(3, 0).double().mul(size).float()).nan_to_num(1.0) > 0.99
    state = optimizer.state[layer[0].weight]
    assert state["waiting_count"] == 0
    torch.testing.assert_close(state["right_basis"].T @ state["right_basis"], torch.eye(RANK), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("useless", [0.0, float("nan"), float("inf")])
def test_a_useless_gradient_leaves_the_basis_and_the_refresh_waits(useless):
    layer, optimizer = layer_and_optimizer()
    step_on(layer, optimizer, rows(300, 0))
    optimizer.param_groups[0]["update_proj_gap"], state = 1, optimizer.state[layer[0].weight]
    before = state["right_basis"].clone()
    step_on(layer, optimizer, torch.full((300, WIDTH), useless))
    assert_identical(state["right_basis"], before)
    assert state["waiting_count"] == 1
    assert_finite(optimizer)


def on_two_ranks(is_free):
    free, subspace.reading_is_free = subspace.reading_is_free, lambda device: is_free
    try:
        (layer, optimizer), rank = layer_and_optimizer(), torch.distributed.get_rank()
        model = DistributedDataParallel(nn.Sequential(layer, nn.LayerNorm(240)))
        for step in range(2):
            for count in (2 + rank, 200) if step == 0 else (200,):
                model(rows(count, 10 * step + rank + 100 * (count < 200))).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return layer[0].weight.detach(), optimizer.state[layer[0].weight]["right_basis"]
    finally:
        subspace.reading_is_free = free


@pytest.mark.parametrize("is_free", [True, False])
def test_ranks_stay_identical_after_a_short_first_micro_batch_and_leave_its_basis(is_free):
    first, second = run_ranks(2, on_two_ranks, is_free)
    assert_identical(first, second)
    assert captured_share(rows(4000, 50), first[1]) > 0.9


def counts_of_a_step(optimizer, model, ids):
    loss = model(ids, labels=ids).loss
    with fake_gpu.counting() as backward:
        loss.backward()
    with fake_gpu.counting() as step:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    optimizer.zero_grad()
    return backward.launches + step.launches, backward.syncs, step.syncs


@pytest.mark.gpu(fake="a real one counts no launches")
def test_a_gpu_refreshes_in_few_operations_and_waits_only_once_in_the_step():
    import transformers

    sizes = {"hidden_size": 144, "intermediate_size": 160, "num_attention_heads": 2, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(vocab_size=200, tie_word_embeddings=True, use_cache=False, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).cuda(), torch.randint(200, (1, 32)).cuda()
    optimizer = altopt.prepare(model, 1e-3, method="galore_muon", rank=2, update_proj_gap=2)
    _, (steady, *_), (launches, *syncs) = (counts_of_a_step(optimizer, model, ids) for _ in range(3))
    assert syncs == [0, 1]
    assert (launches - steady) / (8 * 7 + 1) <= 40
