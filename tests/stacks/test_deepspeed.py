"""ZeRO on two CPU processes, against one."""

import importlib
import os

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer

import altopt.hf
from tests.distributed.ranks import run_ranks
from tests.hf.trainers import DATA, ROWS, arguments, distance, llama, trained, weights


def config(stage, **more):
    sizes = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
    return {"zero_optimization": {"stage": stage}} | sizes | more


def optimizer_for(model, bits):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "state_bits": bits}, {"params": vectors, "weight_decay": 0.0, "state_bits": bits}]
    return altopt.AdamW8bit(groups, 1e-2, weight_decay=0.1, min_8bit_size=128)


def fresh_deepspeed():
    import deepspeed

    # Compiling it takes a minute, and gloo does the same.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.utils.groups._WORLD_GROUP = deepspeed.comm.comm.cdb = None  # They are of an earlier test's processes.
    return deepspeed


def engine_for(model, optimizer, stage):
    return fresh_deepspeed().initialize(model=model, optimizer=optimizer, config=config(stage))[0]


def run(engine, batches):
    for ids in batches:
        own = ids.chunk(2)[dist.get_rank()]
        engine.backward(engine(own, labels=own).loss)
        engine.step()
    return weights(engine.module)


def with_a_resume(stage, bits, folder):
    first, second = (engine_for(model, optimizer_for(model, bits), stage) for model in (llama(), llama()))
    run(first, ROWS.split(4)[:2])
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    dtypes = {
        state["exp_avg"].dtype for state in second.basic_optimizer.state.values() if state["exp_avg"].numel() > 128
    }
    return run(first, ROWS.split(4)[2:]), run(second, ROWS.split(4)[2:]), dtypes


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("bits", [32, 8])
def test_two_ranks_follow_one_process_and_resume_bit_for_bit(tmp_path, stage, bits):
    model = llama()
    optimizer = optimizer_for(model, bits)
    for ids in ROWS.split(4):
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # DeepSpeed's default.
        optimizer.step()
        optimizer.zero_grad()
    for whole, resumed, dtypes in run_ranks(2, with_a_resume, stage, bits, tmp_path):
        assert distance(whole, weights(model), weights(llama())) < (1e-3 if bits == 32 else 0.05)
        assert torch.equal(resumed, whole)
        assert dtypes == {torch.float32 if bits == 32 else torch.uint8}


def refusals():
    for build in (
        lambda model: altopt.AdamW8bit(altopt.galore_param_groups(model, rank=4)),
        lambda model: altopt.Muon(altopt.muon_param_groups(model)),
        lambda model: altopt.ScaledAdamW(altopt.lora_param_groups(altopt.add_moe_lora(model, "q_proj"))),
    ):
        optimizer = build(model := llama())
        before = weights(model)
        with pytest.raises(ValueError, match=r"flattened, as by DeepSpeed ZeRO.*FSDP2"):
            run(engine_for(model, optimizer, 2), ROWS.split(4))
        assert torch.equal(weights(model), before)


def test_methods_that_need_shapes_are_refused_before_a_weight_moves():
    run_ranks(2, refusals)


def trainer_with(folder, optim="adamw_8bit", **changes):
    args = arguments(folder, optim=optim, optim_args="min_8bit_size=1e9", max_steps=4, max_grad_norm=1, **changes)
    return Trainer(llama(), args, train_dataset=DATA[:16])


def in_the_trainer(folder):
    fresh_deepspeed()
    os.environ["MASTER_PORT"] = "0"
    shared = {"per_device_train_batch_size": 2, "ddp_backend": "gloo"}
    with altopt.hf.install():
        first = trainer_with(folder, deepspeed=config(2), save_strategy="steps", save_steps=2, **shared)
        whole = trained(first)
        assert type(first.model_wrapped.basic_optimizer) is altopt.AdamW8bit
        second = trainer_with(folder, deepspeed=config(2), **shared)
        resumed = trained(second, resume_from_checkpoint=str(folder / "checkpoint-2"))
    for name, settings, cause in [
        ("galore_adamw", config(2), "needs their shapes"),
        ("adamw_8bit", config(2, optimizer={"type": "AdamW"}), "delete that section"),
        ("adamw_8bit", config(3), "ZeRO-3"),
    ]:
        with pytest.raises(ValueError, match=cause):
            altopt.hf.optimizer(name, arguments(folder, deepspeed=settings, **shared))
    return whole, resumed


def test_through_the_trainer(tmp_path):
    with altopt.hf.install():
        expected = trained(trainer_with(tmp_path))
    for whole, resumed in run_ranks(2, in_the_trainer, tmp_path):
        assert distance(whole, expected, weights(llama())) < 1e-3
        assert torch.equal(resumed, whole)
