"""What a rank keeps and sends in a steady step of `prepare`'s default, under FSDP2 and tensor parallelism.

A small Llama is counted on four processes. The estimates for Llama-70B's shapes come from the shares that the product
itself computes, and the same formulas are held to those counts.
"""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import altopt
from altopt.low_rank.geometry import geometry_of
from altopt.low_rank.tiling import Tiling
from altopt.optim.shards import Cut, Shard
from altopt.optim.state import fields_of
from tests.distributed.ranks import run_ranks
from tests.distributed.traffic import bytes_sent, own_bytes

SMALL, LARGE = (1024, 256, 896, 2, 8, 2), (128256, 8192, 28672, 80, 64, 8)
BY_COLUMNS = ("o_proj", "down_proj")


def llama(sizes):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **dict(zip(names.split(), sizes, strict=True))))


def counted(shards, tiles):
    """The bytes kept between steps and at a step's start; those sent for gradients, and in all."""
    model, ids = llama(SMALL), torch.randint(SMALL[0], (2, 32))
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (shards, tiles), mesh_dim_names=("dp", "tp"))
        names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
        plan = {name: RowwiseParallel() if name.endswith(BY_COLUMNS) else ColwiseParallel() for name in names}
        plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
        plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
        if tiles > 1:
            parallelize_module(model, mesh["tp"], plan)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["dp"])
    optimizer = altopt.prepare(model, 1e-4, rank=16)
    for _ in range(2):
        between = own_bytes(model, optimizer)
        with bytes_sent() as sent:
            model(ids, labels=ids).loss.backward()
            at_the_start = own_bytes(model, optimizer)
            optimizer.step(), optimizer.zero_grad()
    return between, at_the_start, sent["reduce_scatter"], sum(sent.values())


def estimated(sizes, rank, shards, tiles):
    """As `counted`, without Muon's small Gram matrices; then FSDP2's bytes for whole gradients in fp32."""
    with torch.device("meta"):
        optimizer = altopt.prepare(llama(sizes), 1e-4, rank=rank)
    data, tensor = ((Shard(name, 0, count),) * (count > 1) for name, count in (("dp", shards), ("tp", tiles)))
    state = projections = gradients = gathers = whole = 0
    for slot in filter(geometry_of, optimizer.slots()):
        cuts = (
            (Cut(data), Cut(tensor)) if any(name in slot.name for name in BY_COLUMNS) else (Cut(tensor + data), Cut())
        )
        step = Tiling(geometry := geometry_of(slot), *cuts)
        layer, (left,) = step._replace(lent=("dp",)), geometry.sides

        def others(share):
            return 4 * rank * (share.tile_height - share.cut.chunk(share.height))

        fields = fields_of(optimizer.layout_of(slot)).values()
        state += sum(math.prod(field.shape) * field.dtype.itemsize for field in fields) / (shards * tiles)
        projections += 4 * rank * step.thin.cut.chunk(step.thin.height)
        gradients += others(layer.thin)
        gathers += others(layer.basis(left)) + others(step.basis(left)) + others(step.thin)
        whole += 4 * slot.param.numel() / tiles * (shards - 1) / shards
    return state, state + projections, gradients, gradients + gathers, whole


@pytest.mark.parametrize(("shards", "tiles"), [(4, 1), (2, 2)])
def test_bar_counts_on_four_ranks(side_by_side, shards, tiles):
    results = []
    run = {"the job": lambda: results.extend(run_ranks(4, counted, shards, tiles))}
    side_by_side.time(run, seconds=0, least_rounds=1, warmup=0)
    counts, alone = list(map(max, zip(*results, strict=True))), counted(1, 1)
    *estimates, whole = estimated(SMALL, 16, shards, tiles)
    side_by_side.bar("kept between steps / one process's", counts[0] / alone[0], at_most=0.5)
    side_by_side.bar("kept at a step's start / one process's", counts[1] / alone[1], at_most=0.5)
    unit = whole * 16 / SMALL[1]
    side_by_side.bar("sent for gradients / FSDP2's / (rank/width)", counts[2] / unit, at_most=3)
    side_by_side.figure("the same with bases and directions", counts[3] / unit)
    for name, estimate, count in zip(("between", "start", "gradients", "all"), estimates, counts, strict=True):
        side_by_side.figure(f"estimate / count: {name}", estimate / count)


@pytest.mark.parametrize(("shards", "tiles"), [(8, 1), (1, 8), (64, 1), (8, 8)])
def test_estimates_for_llama_70b(side_by_side, shards, tiles):
    results = []
    run = {"the estimate": lambda: results.extend(estimated(LARGE, 64, shards, tiles))}
    side_by_side.time(run, seconds=0, least_rounds=1, warmup=0)
    names = (
        "kept between steps",
        "kept at a step's start",
        "sent for gradients",
        "sent in all",
        "FSDP2's for whole ones",
    )
    for name, size in zip(names, results, strict=True):
        side_by_side.figure(f"MB {name}", size / 1e6)
