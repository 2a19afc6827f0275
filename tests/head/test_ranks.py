"""The fused head under DDP and FSDP2."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import altopt
from altopt.head import chunks
from tests.distributed.ranks import run_ranks
from tests.low_rank.models import VOCABULARY, language_model, tokens
from tests.training import relative_error


def wrapped(model, way):
    """Accelerate gives the last norm and the head a unit of their own, as "tail" does."""
    if way.startswith("ddp"):
        return DistributedDataParallel(model, find_unused_parameters=way == "ddp, unused")
    options = {"mesh": init_device_mesh("cpu", (2,)), "reshard_after_forward": True}
    table = [model.model.embed_tokens] * model.config.tie_word_embeddings
    for unit in (*model.model.layers, *[[model.model.norm, *table, model.lm_head]] * (way == "tail"), model):
        fully_shard(unit, **options)
    return model


def train(way, tied, options, fused_head):
    model, start, kernel, calls = language_model(tied=tied), language_model(tied=tied), chunks.softmax_gradient, []
    optimizer = altopt.prepare(wrapper := wrapped(model, way), 1e-3, eps=1e-3, fused_head=fused_head, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "_CHUNK_VALUES", 20 * VOCABULARY)
        patch.setattr(chunks, "softmax_gradient", lambda *job: calls.append(kernel(*job)))
        for step in range(3):
            ids = tokens(step, dist.get_rank(), 2)
            outputs = wrapper(input_ids=ids, labels=ids)
            (outputs.loss + (outputs.logits.sin().mean() if step == 2 else 0)).backward()
            if step == 1:
                logits = outputs.logits.detach() + 0
            optimizer.step(), optimizer.zero_grad()
    assert bool(calls) == fused_head
    ends = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return [(end - each).detach() for end, each in zip(ends, start.parameters(), strict=True)], logits


def both_ways(*case):
    (ours, logits), (theirs, their_logits) = train(*case, True), train(*case, False)
    torch.testing.assert_close(logits, their_logits)
    return relative_error(ours, theirs)


@pytest.mark.parametrize("options", [{"rank": 4}, {"method": "adamw_8bit"}], ids=["projected", "whole"])
@pytest.mark.parametrize(
    ("way", "tied"), [("ddp", True), ("ddp, unused", False), ("root", True), ("tail", False), ("tail", True)]
)
def test_ranks_train_as_they_do_unfused(way, tied, options):
    assert max(run_ranks(2, both_ways, way, tied, options)) < 1e-3
