"""The projected rules under tensor parallelism, with and without FSDP2 and the low-rank pass, against one process."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import altopt
from altopt.low_rank.gradient import projection_of
from tests.distributed.ranks import run_ranks
from tests.distributed.traffic import bytes_sent, own_bytes
from tests.low_rank.models import language_model, loss_of, tokens
from tests.networks import movement, weights
from tests.training import assert_identical, relative_error

MESHES = {"alone": (1, 1), "tp": (1, 2), "fsdp": (4, 1), "fsdp+tp": (2, 2)}
MUON = {"method": "galore_muon", "state_bits": 32}
ADAMW = {"method": "galore_adamw", "eps": 1e-4}


class Block(nn.Module):
    """It has a tall and a wide matrix that are split by rows, and one of each that is split by columns."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)
        self.value, self.out = nn.Linear(width, width // 2, bias=False), nn.Linear(width // 2, width, bias=False)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(self.up(normed).tanh()) + self.out(self.value(normed).tanh())


def laid_out(layout, width=24):
    """As torchtitan does it, with sequence parallelism and a vocabulary that is split."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(64, width), Block(width), Block(width), nn.Linear(width, 64, bias=False))
    mesh = init_device_mesh("cpu", MESHES[layout], mesh_dim_names=("dp", "tp")) if layout != "alone" else None
    if "tp" in layout:
        plan = {"0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))}
        plan |= {"3": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())}
        for block in "12":
            plan[f"{block}.norm"] = SequenceParallel()
            plan |= {f"{block}.{name}": ColwiseParallel(input_layouts=Shard(1)) for name in ("up", "value")}
            plan |= {f"{block}.{name}": RowwiseParallel(output_layouts=Shard(1)) for name in ("down", "out")}
        parallelize_module(model, mesh["tp"], plan)
    for module in (model[1], model[2], model) if "fsdp" in layout else ():
        fully_shard(module, mesh=mesh["dp"])
    return model


def prepared(layout, options, width=24):
    model, targets = laid_out(layout, width), ["up", "down", "value", "out", "3"]
    return model, altopt.prepare(model, 1e-3, **{"rank": 4, "update_proj_gap": 2, "target_modules": targets} | options)


def backward(layout, model, step, part=0, parts=1):
    world, tiles = MESHES[layout]
    ids = tokens(step, part * world + (dist.get_rank() // tiles if world > 1 else 0), parts * world)
    (nn.functional.cross_entropy(model(ids).mT, ids.roll(1, 1)) / parts).backward()


def train(layout, model, optimizer, steps):
    for step in steps:
        for part in range(parts := 1 if step % 2 == 0 else 3):
            backward(layout, model, step, part, parts)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step(), optimizer.zero_grad()
    return weights(model)


def trajectories(layout, cases):
    return [train(layout, *prepared(layout, options), range(4)) for options in cases]


def on(layout, function, *arguments):
    world = MESHES[layout][0] * MESHES[layout][1]
    return run_ranks(world, function, layout, *arguments) if world > 1 else [function(layout, *arguments)]


def error_of(result, expected):
    start = weights(laid_out("alone"))
    return relative_error(movement(result, start), movement(expected, start))


CASES = [
    MUON,
    ADAMW | {"proj_type": "full"},
    MUON | {"low_rank_backward": False},
    ADAMW | {"residual": True, "proj_type": "reverse_std"},
]


@pytest.mark.parametrize("layout", ["tp", "fsdp+tp"])
def test_it_follows_one_process_across_a_refresh(layout):
    first, *others = on(layout, trajectories, CASES)
    for other in others:
        assert_identical(other, first)
    assert max(map(error_of, first, trajectories("alone", CASES))) < 1e-3


def with_transformers_plan(folder):
    options = {"distributed_config": transformers.DistributedConfig(tp_size=2)} if dist.is_initialized() else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()
    optimizer = altopt.prepare(model, 1e-3, rank=4, update_proj_gap=2, **MUON)
    for step in range(3):
        loss_of(model, tokens(step)).backward()
        assert all(projection_of(param.grad) for param in model.parameters() if param.ndim == 2)
        optimizer.step(), optimizer.zero_grad()
    return weights(model)


@pytest.mark.skipif(not hasattr(transformers, "DistributedConfig"), reason="this transformers splits no DTensors")
def test_transformers_own_plan(tmp_path):
    config = language_model(tied=True).config
    config.vocab_size, config.num_key_value_heads = 62, 2
    start = weights(model := transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(tmp_path)
    first, second = run_ranks(2, with_transformers_plan, tmp_path)
    assert_identical(first, second)
    assert relative_error(movement(first, start), movement(with_transformers_plan(tmp_path), start)) < 1e-3


def save(layout, options, folder):
    train(layout, *(job := prepared(layout, options)), range(1))
    dcp.save(dict(zip("mo", get_state_dict(*job), strict=True)), checkpoint_id=folder)
    return train(layout, *job, range(1, 3))


def resume(layout, options, folder):
    dcp.load(
        state := dict(zip("mo", get_state_dict(*(job := prepared(layout, options))), strict=True)), checkpoint_id=folder
    )
    set_state_dict(*job, model_state_dict=state["m"], optim_state_dict=state["o"])
    return train(layout, *job, range(1, 3))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("saver", "loaders", "options", "tolerance"),
    [("fsdp+tp", ("alone", "tp", "fsdp"), MUON, 1e-3), ("tp", ("fsdp+tp",), {"state_bits": 8}, 0.05)],
)
def test_a_checkpoint_loads_under_any_other_layout(saver, loaders, options, tolerance, tmp_path):
    expected = on(saver, save, options, tmp_path)[0]
    for loader in loaders:
        assert error_of(on(loader, resume, options, tmp_path)[0], expected) < tolerance


def costs(layout):
    """The bytes that it keeps between steps and at a step's start, and those that a steady step sends."""
    model, optimizer = prepared(layout, {"rank": 8, "update_proj_gap": 9}, width=64)
    train(layout, model, optimizer, range(1))
    between = own_bytes(model, optimizer)
    with bytes_sent() as sent:
        backward(layout, model, 1)
        at_the_start = own_bytes(model, optimizer)
        optimizer.step()
    return between, at_the_start, sent


def test_a_rank_of_four_keeps_little_more_than_a_quarter():
    alone = costs("alone")
    for between, at_the_start, _ in on("fsdp", costs):
        assert between < 0.35 * alone[0]
        assert at_the_start < 0.35 * alone[1]


def test_a_steady_step_sends_nothing_as_large_as_a_weight():
    for _, _, sent in on("fsdp+tp", costs):
        assert sent
        thin = sum(4 * 8 * sum(param.shape) for param in laid_out("alone", 64).parameters() if param.ndim == 2)
        assert sum(sent.values()) < 1.5 * thin


def refusals(layout):
    with pytest.raises(ValueError, match=r"Shard\(dim=1\).*needs Shard\(0\).*projected Muon also with tensor"):
        altopt.prepare(laid_out(layout), 1e-3, method="muon")
    packed = distribute_tensor(torch.ones(8, 8), init_device_mesh("cpu", (2,)), [_StridedShard(0, split_factor=2)])
    with pytest.raises(ValueError, match="it must be cut in runs"):
        altopt.GaLoreAdamW([{"params": [nn.Parameter(packed)], "rank": 2}])


def replicated(layout):
    replicate = pytest.importorskip("torch.distributed._composable.replicate_with_fsdp").replicate
    mesh, model = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp")), Block(8)
    replicate(parallelize_module(model, mesh["tp"], {"up": ColwiseParallel()}), mesh=mesh["dp"])
    with pytest.raises(ValueError, match=r"up\.weight.* is split, and then replicated"):
        altopt.prepare(model, 1e-3, rank=2, target_modules=["up"])
    if dims := getattr(torch.distributed.fsdp, "DataParallelMeshDims", None):
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
        model = fully_shard(distribute_module(Block(8), mesh), mesh=mesh, dp_mesh_dims=dims(shard="dp"))
        altopt.prepare(model, 1e-3, rank=2, target_modules=["up"])
        with pytest.raises(ValueError, match="as under dp_mesh_dims"):
            model(distribute_tensor(torch.ones(2, 8), mesh, [Shard(0)]))


def with_a_whole_right_basis(layout):
    """Format 2 kept it whole in the live state, which is what a pickle of the optimizer has."""
    mesh = init_device_mesh("cpu", (2,))
    param = nn.Parameter(distribute_tensor(torch.ones(12, 6), mesh, [Shard(0)]))
    param.grad = distribute_tensor(torch.randn(12, 6), mesh, [Shard(0)])
    (optimizer := altopt.GaLoreAdamW([{"params": [param], "rank": 2}])).step()
    own, whole = optimizer.state[param]["right_basis"], optimizer.state_dict()["state"][0]["right_basis"].full_tensor()
    optimizer.state[param]["right_basis"] = whole
    assert torch.equal(next(iter(pickle.loads(pickle.dumps(optimizer)).state.values()))["right_basis"], own)


def test_a_pickle_with_a_whole_right_basis_opens():
    on("tp", with_a_whole_right_basis)


def test_other_layouts_are_refused_on_every_rank():
    on("tp", refusals), on("tp", replicated)
