"""Fused experts and convolutions under the low-rank pass, against ordinary GaLore."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import altopt
import altopt.hf
from altopt.low_rank import experts
from altopt.low_rank.gradient import projection_of
from altopt.low_rank.weight import ProjectedWeight
from altopt.models.kinds import grouped_experts_forward
from altopt.narrow.model import narrow_weights_of
from tests.distributed.ranks import run_ranks
from tests.hf.trainers import DATA, arguments
from tests.low_rank.models import both_ways, loss_of, run, tokens
from tests.low_rank.test_ranks import logged_collectives
from tests.models.architectures import tiny_causal_models
from tests.narrow.models import saved
from tests.networks import movement, weights
from tests.training import assert_identical, relative_error


def galore(model, gap=2, **keys):
    """A large epsilon keeps the directions that an expert's few tokens leave open from becoming whole steps."""
    return altopt.GaLoreAdamW(altopt.galore_param_groups(model, 4, gap, scale=1.0, **keys), lr=1e-2, eps=1e-3)


def mixture(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 12}
    sizes |= {"vocab_size": 61, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(use_cache=False, **sizes | changes)).train()


@pytest.mark.filterwarnings("ignore:rank 4 is above")
def test_every_architecture_with_experts_trains_as_under_ordinary_galore():
    tested, wrong, whole = [], {}, set()
    for kind, model in tiny_causal_models(r"class \w*Expert"):
        ids = torch.randint(5, 100, (2, 16))
        try:
            loss_of(copy.deepcopy(model.eval()), ids).backward()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            continue  # These sizes do not suit it.

        def train(model, optimizer, ids=ids):
            return run(model, optimizer, 2, loss=lambda model, _: loss_of(model, ids))

        def noted(weight, matrix, kind=kind, receive=ProjectedWeight.receive_whole):
            if matrix.ndim == 3 and any(grouped_experts_forward(owner()) for owner, _ in weight.owners):
                whole.add(kind)
            receive(weight, matrix)

        with mock.patch.object(ProjectedWeight, "receive_whole", noted):
            results = both_ways(train, lambda model=model: copy.deepcopy(model), lambda model: galore(model, gap=9))
        tested.append(kind)
        if not (error := relative_error(*results)) < 2e-3:
            wrong[kind] = error
    assert (wrong, whole) == ({}, set())
    assert {"qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "llama4_text", "granitemoe", "olmoe"} <= set(tested)


@pytest.mark.parametrize("keys", [{}, {"proj_type": "reverse_std"}, {"proj_type": "full"}])
def test_accumulation_across_refreshes(keys):
    def train(model, optimizer):
        moved = run(model, optimizer, 1) + run(model, optimizer, [1], parts=2) + run(model, optimizer, [2])
        loss_of(model, tokens(3)).backward()
        return moved, model.model.layers[0].mlp.experts.down_proj.grad

    (ours, grad), (theirs, whole) = both_ways(train, mixture, lambda model: galore(model, **keys))
    assert relative_error(ours, theirs) < 1e-3
    assert projection_of(grad)
    torch.testing.assert_close((grad * whole).sum(), grad.norm().square(), rtol=1e-3, atol=0)


class Stack(nn.Module):
    """Its caller says how many rows each expert gets."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts, self.bias = nn.Parameter(0.3 * torch.randn(4, 8, 12)), nn.Parameter(torch.zeros(8))

    def forward(self, seed, counts):
        rows = torch.randn(sum(counts), 12, generator=torch.Generator().manual_seed(seed)).to(self.bias.device)
        ends = torch.tensor(counts, device=rows.device).cumsum(0, dtype=torch.int32)
        return (functional.grouped_mm(rows, self.experts.transpose(1, 2), offs=ends) + self.bias).sin().sum()


def for_a_stack(model, gap=3):
    groups = [{"params": [model.experts], "rank": 4, "update_proj_gap": gap}, {"params": [model.bias]}]
    return altopt.GaLoreAdamW(groups, lr=1e-2, eps=1e-3)


COUNTS = [[8, 8, 0, 0], [8, 8, 0, 0], [8, 0, 8, 0], [0, 8, 8, 0], [0, 8, 8, 0], [8, 8, 0, 0]]


@pytest.mark.gpu
def test_an_idle_expert_keeps_its_basis_and_makes_no_step_a_refresh():
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def train(model, optimizer):
        searched, bases = [], []
        with mock.patch.object(experts, "new_bases", wraps=experts.new_bases) as search:
            for step, counts in enumerate(COUNTS):
                model(step, counts).backward()
                optimizer.step(), optimizer.zero_grad()
                searched.append([due.expert for call in search.call_args_list for due in call.args[1]])
                search.reset_mock(), bases.append(optimizer.state[model.experts]["left_basis"].clone())
        return searched, bases, weights(model)

    (searched, bases, ours), (_, wanted, theirs) = both_ways(train, lambda: Stack().to(device), for_a_stack)
    assert searched == [[0, 1], [], [2], [1, 2], [], [0]]
    assert torch.equal(bases[4][0], bases[0][0])
    torch.testing.assert_close(bases, wanted, atol=1e-3, rtol=0)
    start = weights(Stack().to(device))
    assert relative_error(movement(ours, start), movement(theirs, start)) < 1e-3


def test_an_expert_with_too_few_tokens_gives_way_to_the_next_micro_batch():
    def train(model, optimizer):
        for seed, counts in enumerate([[2, 0, 8, 0], [8, 8, 0, 0]]):
            model(seed, counts).backward()
        optimizer.step()
        return movement(weights(model), weights(Stack()))

    assert relative_error(*both_ways(train, Stack, for_a_stack)) < 1e-3


def test_a_refresh_keeps_what_is_in_the_gradient_already():
    for earlier in ("assigned", "not finite"):
        altopt.low_rank_backward(model := Stack(), for_a_stack(model))
        if earlier == "assigned":
            model.experts.grad = torch.full_like(model.experts, 100)
        else:
            (model(1, [8] * 4) * float("inf")).backward()
        model(0, [8] * 4).backward()
        norm = model.experts.grad.norm()
        assert norm > 0.99 * 100 * model.experts.numel() ** 0.5 if earlier == "assigned" else not norm.isfinite()


def of_one_rank(counts, rank):
    """The first process has the even experts' tokens, and the second the odd ones' and some of the first expert's."""
    return [count * (expert % 2 == rank or expert == 0) for expert, count in enumerate(counts)]


def among_ranks(mode):
    model, rank, messages = Stack(), dist.get_rank(), []
    if mode == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    altopt.low_rank_backward(model, optimizer := for_a_stack(model))
    model = DistributedDataParallel(model) if mode == "ddp" else model
    for step, counts in enumerate(COUNTS):
        context, log = logged_collectives()
        with context:
            model(2 * step + rank, of_one_rank(counts, rank)).backward()
            optimizer.step(), optimizer.zero_grad()
        messages.append(log)
    return weights(model), messages


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_processes_agree_on_experts_that_only_one_of_them_uses(mode):
    first, second = run_ranks(2, among_ranks, mode)
    assert_identical(first, second)
    assert len(first[1][1]) == len(first[1][4]) <= (2 if mode == "ddp" else 6)
    optimizer = for_a_stack(model := Stack())
    for step, counts in enumerate(COUNTS):
        (sum(model(2 * step + rank, of_one_rank(counts, rank)) for rank in (0, 1)) / 2).backward()
        optimizer.step(), optimizer.zero_grad()
    assert relative_error(movement(first[0], weights(Stack())), movement(weights(model), weights(Stack()))) < 1e-3


def edited_while_an_expert_waits():
    altopt.low_rank_backward(inner := Stack(), optimizer := for_a_stack(inner))
    model = DistributedDataParallel(inner) if dist.is_initialized() else inner
    model(0, [8, 8, 0, 0]).backward()
    optimizer.step(), optimizer.zero_grad()
    with getattr(model, "no_sync", contextlib.nullcontext)():
        model(1, [8, 8, 8, 0]).backward()
    inner.experts.grad.mul_(0.01)
    model(2, [8, 8, 0, 0]).backward()
    return inner.experts.grad.add_(torch.ones_like(inner.experts) * torch.eye(4)[3, :, None, None]).norm(dim=(1, 2))


def test_a_gradient_that_waits_for_the_other_processes_is_scaled_and_added_to():
    torch.testing.assert_close(run_ranks(2, edited_while_an_expert_waits)[0], edited_while_an_expert_waits())


@pytest.mark.gpu(needs=1)
def test_a_gpu_makes_the_cpus_update_of_real_experts():
    def on(device):
        altopt.low_rank_backward(model := mixture().to(device), optimizer := galore(model))
        return [each.cpu() for each in run(model, optimizer, 3, loss=lambda model, ids: loss_of(model, ids.to(device)))]

    assert relative_error(on("cuda"), on("cpu")) < 1e-3


def split_experts():
    for dim, message in enumerate(["are split among processes", "each expert's matrix must be whole"]):
        model = Stack()
        model.experts = nn.Parameter(distribute_tensor(model.experts, init_device_mesh("cpu", (2,)), [Shard(dim)]))
        with pytest.raises(ValueError, match=message):
            altopt.low_rank_backward(model, for_a_stack(model))


def test_experts_that_are_split_among_ranks_are_refused():
    run_ranks(2, split_experts)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_narrow_experts_follow_float_ones(implementation):
    results = []
    for bits in (8, None):
        start = saved(model := mixture(experts_implementation=implementation))
        optimizer = altopt.prepare(model, 1e-2, method="galore_adamw", rank=4, eps=1e-3, weight_bits=bits)
        assert any(weight.ndim == 3 for weight in narrow_weights_of(model)) == bool(bits)
        run(model, optimizer, 2)
        with torch.no_grad():
            results.append((saved(model) - start, copy.deepcopy(model)(tokens(9)).logits))
        loss_of(copy.deepcopy(model), tokens(9)).backward()
    assert all(relative_error([got], [wanted]) < 0.1 for got, wanted in zip(*results, strict=True))


def test_an_expert_that_wakes_merges_nothing_and_loses_nothing():
    def train(model, bits):
        optimizer = altopt.prepare(model, 1e-2, rank=4, weight_bits=bits, target_modules=["experts"])
        for step, counts in enumerate(COUNTS[:3]):
            master = model.experts.store.master if bits else None
            model(step, counts).backward()
            optimizer.step(), optimizer.zero_grad()
        assert not bits or model.experts.store.master is master
        return [saved(model) - saved(Stack())]

    assert relative_error(train(Stack(), 8), train(Stack(), None)) < 0.1


def test_a_convolutions_whole_gradient_does_not_outlive_its_layer():
    def convolutions():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 2)).to(memory_format=torch.channels_last)

    def train(model, optimizer):
        seen = []
        model[0].bias.register_hook(lambda _: seen.append(bool(projection_of(model[2].weight.grad))))
        return run(model, optimizer, 3, loss=lambda model, ids: model((ids / 61).view(1, 3, 8, 8)).sin().sum()), seen

    (ours, seen), (theirs, _) = both_ways(train, convolutions, lambda model: galore(model, target_modules=["0", "2"]))
    assert relative_error(ours, theirs) < 1e-3
    assert seen == [True] * 3


def test_a_trainer_resumes_narrow_experts(tmp_path):
    def trainer_for():
        args = arguments(tmp_path, max_steps=2, save_strategy="steps", save_steps=2)
        return altopt.hf.attach(transformers.Trainer(mixture(), args, train_dataset=DATA), rank=4, weight_bits=4)

    (first := trainer_for()).train()
    (second := trainer_for()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert any(weight.ndim == 3 for weight in narrow_weights_of(second.model))
    assert torch.equal(saved(second.model), saved(first.model))
    assert not torch.equal(saved(first.model), saved(mixture()))
