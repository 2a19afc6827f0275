"""`LowRankBackward` in the real Trainer and in TRL's."""

import pytest
import torch
from transformers import Trainer, TrainerCallback

import altopt.hf
from tests.distributed.ranks import run_ranks
from tests.hf.trainers import (
    DATA,
    arguments,
    distance,
    llama,
    logged,
    loss_of,
    sft_trainer_for,
    trained,
    trainer_for,
    weights,
)

PROJECTED = {"embeddings": "project", "scale": 1}


class GradientKinds(TrainerCallback):
    def __init__(self):
        self.of_matrices = set()

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.of_matrices |= {type(param.grad).__name__ for param in model.parameters() if param.ndim == 2}


def with_it(trainer):
    trainer.add_callback(altopt.hf.LowRankBackward())
    return trainer


@pytest.mark.parametrize("make", [trainer_for, sft_trainer_for])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_it_matches_ordinary_galore_and_keeps_no_whole_gradient(make, checkpointing, tmp_path):
    settings = {"options": PROJECTED, "gradient_checkpointing": checkpointing, "adam_epsilon": 1e-5}
    expected = trained(make("galore_adamw", tmp_path, **settings))
    trainer = with_it(make("galore_adamw", tmp_path, **settings))
    trainer.add_callback(kinds := GradientKinds())
    assert distance(trained(trainer), expected, weights(llama())) < 1e-3
    assert kinds.of_matrices == {"LowRankGradient"}


@pytest.mark.parametrize("precision", ["bf16 weights", "autocast"])
def test_it_learns_with_clipping_and_accumulation_and_resumes_bit_for_bit(precision, tmp_path):
    def trainer(**changes):
        model = llama(dtype=torch.float32 if precision == "autocast" else torch.bfloat16, tie_word_embeddings=True)
        changes |= {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1, "bf16": precision == "autocast"}
        return with_it(trainer_for("galore_adamw_8bit", tmp_path, model=model, options=PROJECTED, **changes))

    whole = trainer(save_strategy="steps", save_steps=1)
    before = loss_of(whole.model)
    expected = trained(whole)
    assert loss_of(whole.model) < before - 0.02
    assert min(logged(whole, "grad_norm")) > 0.1
    for stop in (3, 4):
        assert torch.equal(trained(trainer(), resume_from_checkpoint=str(tmp_path / f"checkpoint-{stop}")), expected)


def test_it_ends_with_training_and_can_start_again(tmp_path):
    trainer = with_it(trainer_for("galore_adamw", tmp_path, max_steps=2, lr_scheduler_type="constant"))
    for _ in range(2):
        trainer.train()
        loss_of(trainer.model).backward()
        assert {type(param.grad) for param in trainer.model.parameters()} == {torch.Tensor}
    assert {state["step"] for state in trainer.optimizer.state.values()} == {4}


@pytest.mark.parametrize("next_run", ["with it", "plain AdamW"])
def test_an_interrupted_run_does_not_reach_into_the_next(next_run, tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise InterruptedError

    first = with_it(trainer_for("galore_adamw", tmp_path))
    first.add_callback(Interrupt())
    with pytest.raises(InterruptedError):
        first.train()
    before = weights(model := first.model)
    if next_run == "with it":
        second = with_it(trainer_for("galore_adamw", tmp_path, model=model))
    else:
        second = Trainer(model, arguments(tmp_path, optim="adamw_torch"), train_dataset=DATA)
        with pytest.raises(RuntimeError, match="still on for another optimizer"):
            second.train()
        assert torch.equal(weights(model), before)
    assert not torch.equal(trained(second), before)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("galore_adamw", {"options": {"residual": True}}, "residual=True needs the whole gradient"),
        ("adamw_8bit", {}, "projects nothing"),
        ("galore_adamw", {"in_backward": True}, "step_in_backward"),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(name, settings, message, tmp_path):
    trainer = with_it(trainer_for(name, tmp_path, **settings))
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert torch.equal(weights(trainer.model), weights(llama()))


def _train_on_a_rank(folder):
    from accelerate.state import AcceleratorState

    settings = {"options": PROJECTED, "ddp_backend": "gloo", "adam_epsilon": 1e-5, "per_device_train_batch_size": 2}
    try:
        trainer = with_it(trainer_for("galore_adamw", folder, **settings))
        got = trained(trainer)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        return got, trained(trainer_for("galore_adamw", folder, **settings))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)  # These processes go on to other tests.


def test_under_the_trainers_ddp_replicas_agree_and_follow_ordinary_galore(tmp_path):
    (first, expected), (second, _) = run_ranks(2, _train_on_a_rank, tmp_path)
    assert torch.equal(first, second)
    assert distance(first, expected, weights(llama())) < 1e-3
