"""The Trainer on one GPU, and on two under DDP and FSDP2."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainingArguments

import altopt.hf
import altopt.vcas
from tests.distributed.ranks import run_gpu_ranks
from tests.hf.trainers import DATA, arguments, llama, logged, trainer_for
from tests.networks import movement, weights
from tests.training import assert_identical, relative_error

pytestmark = pytest.mark.gpu(needs=1)
two_gpus = pytest.mark.gpu(needs=2)
STEPS, CLIP = 4, 0.5
WRAPPERS = {"one device": torch.nn.Module, "ddp": DistributedDataParallel, "fsdp2": FSDPModule}


class Run(NamedTuple):
    update: list[torch.Tensor]
    norms: list[float]


def build(method, layout, folder, **changes):
    """Every layout steps on the same eight rows."""
    changes |= {"use_cpu": False, "max_steps": STEPS, "max_grad_norm": CLIP}
    changes |= {"per_device_train_batch_size": 8 if layout == "one device" else 4, "dataloader_drop_last": True}
    changes |= {"adam_epsilon": 1e-3}  # With a tiny one, rounding would decide the first update of a small gradient.
    if layout == "fsdp2":
        changes |= {"fsdp": True, "fsdp_config": {"version": 2}}
    if method == "vcas":
        scheme = altopt.vcas.VcasSampleScheme(
            altopt.vcas.VcasSampleArguments(cal_var_freq=2, s_update_step=0.2), seed=0
        )
        return altopt.vcas.VcasTrainer(llama(), scheme, arguments(folder, **changes), train_dataset=DATA)
    if method == "muon":
        return trainer_for("muon", folder, options={"state_bits": 32}, **changes)
    options = {"embeddings": "project", "scale": 1, "update_proj_gap": 3}
    trainer = trainer_for("galore_adamw", folder, options=options, **changes)
    trainer.add_callback(altopt.hf.LowRankBackward())
    return trainer


def train(method, layout, folder, resume=None, **changes):
    from accelerate.state import AcceleratorState

    try:
        with mock.patch.object(TrainingArguments, "n_gpu", 1):  # As if each process saw only its own GPU.
            trainer = build(method, layout, folder, **changes)
            trainer.train(resume_from_checkpoint=resume)
        assert isinstance(trainer.model_wrapped, WRAPPERS[layout])
        assert all(param.is_cuda for param in trainer.model.parameters())
        trained = [weight.cpu() for weight in weights(trainer.model)]
        return Run(movement(trained, weights(llama())), logged(trainer, "grad_norm"))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)  # The next run may have another precision.


def whole_and_resumed(method, layout, folder):
    whole = train(method, layout, folder, save_strategy="steps", save_steps=2)
    return whole, train(method, layout, folder, resume=str(folder / "checkpoint-2"))


@pytest.mark.parametrize("method", ["low-rank", "muon", "vcas"])
def test_one_device_resumes_bit_for_bit(method, tmp_path):
    whole, resumed = whole_and_resumed(method, "one device", tmp_path)
    assert all(update.any() for update in whole.update)
    assert_identical(resumed, whole)


@two_gpus
@pytest.mark.parametrize(
    ("method", "layout"),
    [("low-rank", "ddp"), ("low-rank", "fsdp2"), ("muon", "ddp"), ("muon", "fsdp2"), ("vcas", "ddp")],
)
def test_two_ranks_agree_and_resume_bit_for_bit(method, layout, tmp_path):
    (whole, resumed), other_rank = run_gpu_ranks(whole_and_resumed, method, layout, tmp_path)
    assert all(update.any() for update in whole.update)
    assert_identical([resumed, *other_rank], [whole] * 3)


@two_gpus
@pytest.mark.parametrize("method", ["low-rank", "muon"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("precision", "rounding"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_two_ranks_log_the_norms_and_make_the_update_of_one_process(method, layout, precision, rounding, tmp_path):
    expected = train(method, "one device", tmp_path, **{precision: True})
    assert len(expected.norms) == STEPS
    assert min(expected.norms) > CLIP
    for found in run_gpu_ranks(train, method, layout, tmp_path, **{precision: True}):
        assert found.norms == pytest.approx(expected.norms, rel=rounding)
        assert relative_error(found.update, expected.update) < 8 * rounding


@two_gpus
def test_two_visible_gpus_without_torchrun_are_refused(tmp_path):
    with pytest.raises(ValueError, match="torchrun"):
        build("low-rank", "one device", tmp_path).train()
