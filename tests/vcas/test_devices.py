"""VCAS on two GPUs in one process."""

import pytest
import torch
import transformers
from accelerate import dispatch_model
from torch import nn

import altopt.vcas
from tests.vcas import models
from tests.vcas.statistics import gradient
from tests.vcas.test_adaptive import LAVISH, always_pays
from tests.vcas.test_stand_ins import around
from tests.vcas.test_trainer import examples

pytestmark = pytest.mark.gpu(needs=2)
OUTSIDE = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0, "model.norm": 1, "lm_head": 1}


def sampled_gradients(device_map, checkpointed, **options):
    torch.manual_seed(0)
    model, loss = models.checkpointed(*models.llama()) if checkpointed else models.llama()
    dispatch_model(model, device_map)
    scheme = altopt.vcas.apply(model, LAVISH, **options)
    if not scheme.adaptive:
        scheme.set_ratios(act=0.5, weight=0.5, fixed=False)
        scheme.adapt(lambda _: loss(), range(2))
    grads = [gradient(model, loss) for _ in range(3)][-1]
    assert max(scheme.act_ratio_sched) < 1
    return {name: grad.cpu() for name, grad in grads.items()}


@always_pays
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_model_over_two_gpus_is_sampled_as_on_one(checkpointed, adaptive):
    spread, whole = (
        sampled_gradients(places, checkpointed, adaptive=adaptive)
        for places in (OUTSIDE | {"model.layers.1": 1}, {"": 0})
    )
    torch.testing.assert_close(spread, whole, rtol=1e-3, atol=1e-5)


def test_blocks_that_checkpoint_before_their_inputs_are_moved():
    def sampled(device):
        torch.manual_seed(0)
        model, x = (
            dispatch_model(around(), {"stem": 0, "blocks.0": 0, "blocks.1": device, "head": device}),
            models.features(),
        )
        altopt.vcas.apply(model).set_ratios(act=0.5, weight=0.5)
        return {name: grad.cpu() for name, grad in gradient(model, lambda: model(x.cuda()).square().mean()).items()}

    torch.testing.assert_close(sampled(1), sampled(0), rtol=1e-3, atol=1e-5)


class Spanning(models.Block):
    def forward(self, x):
        inner = self.up(self.norm(x)).tanh()
        return x + self.down(inner.to(self.down.weight.device)).to(x.device)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_block_over_two_gpus_is_sampled_as_on_one(recompute):
    def sampled(device):
        torch.manual_seed(0)
        model, loss = models.own(block=Spanning, depth=1, device="cuda:0")
        model.blocks[0].down.to(device)
        altopt.vcas.apply(model, checkpoint=recompute).set_ratios(act=0.5, weight=1 - 0.5 * recompute)
        return {name: grad.cpu() for name, grad in gradient(model, loss).items()}

    torch.testing.assert_close(sampled("cuda:1"), sampled("cuda:0"), rtol=1e-3, atol=1e-5)


def test_data_parallel_is_refused_with_the_command_to_use(tmp_path):
    model, message = models.Stack().cuda(), r"cannot run under nn\.DataParallel.*torchrun"
    with pytest.raises(ValueError, match=message):
        altopt.vcas.apply(nn.DataParallel(model))
    altopt.vcas.apply(model)
    with pytest.raises(ValueError, match=message):
        nn.DataParallel(model)(models.features().cuda())
    with pytest.raises(ValueError, match=message):
        altopt.vcas.VcasTrainer(
            models.bert_model(), args=transformers.TrainingArguments(tmp_path), train_dataset=examples()
        )
