import pytest
import torch
from transformers import TrainerCallback

import altopt.hf
from tests.hf.trainers import OPTIONS, distance, llama, logged, loss_of, trained, trainer_for, weights


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("micro_batches", [1, 4])
def test_it_matches_the_ordinary_step(name, micro_batches, tmp_path):
    """An epoch has five batches, so every other window of four is cut short."""
    settings = {"gradient_accumulation_steps": micro_batches, "max_steps": 4, "warmup_steps": 1}
    ordinary = trainer_for(name, tmp_path, **settings)
    in_backward = trainer_for(name, tmp_path, in_backward=True, **settings)
    expected, got = trained(ordinary), trained(in_backward)
    assert distance(got, expected, weights(llama(name))) < (0.05 if "8bit" in name else 1e-3)
    assert {state["step"] for state in in_backward.optimizer.state.values()} == {4}


class Watch(TrainerCallback):
    """The rate that each step applied, as the decay of an embedding's row that no token uses."""

    def __init__(self):
        self.rates, self.gradients = [], []

    def on_step_begin(self, args, state, control, model, **_):
        self.before = model.model.embed_tokens.weight[-1].norm().item()

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients += [param for param in model.parameters() if param.grad is not None]

    def on_step_end(self, args, state, control, model, **_):
        self.rates.append((1 - model.model.embed_tokens.weight[-1].norm().item() / self.before) / args.weight_decay)


def test_the_logged_rate_is_the_applied_rate_and_no_gradient_is_kept(tmp_path):
    settings = {"gradient_accumulation_steps": 5, "warmup_steps": 2, "weight_decay": 1.0, "max_steps": 5}
    trainer = trainer_for("galore_adamw", tmp_path, model=llama(vocab_size=33), in_backward=True, **settings)
    trainer.add_callback(watch := Watch())
    trainer.train()
    assert len(set(logged(trainer, "learning_rate"))) == 5
    assert watch.rates == pytest.approx(logged(trainer, "learning_rate"), abs=1e-6)
    assert watch.gradients == []


def assert_backward_only_makes_gradients(model):
    before = weights(model)
    loss_of(model).backward()
    assert torch.equal(weights(model), before)
    assert all(param.grad is not None for param in model.parameters())


def test_hooks_end_with_training_and_never_stack(tmp_path):
    trainer = trainer_for("galore_adamw", tmp_path, in_backward=True, max_steps=2, lr_scheduler_type="constant")
    trainer.train()
    assert_backward_only_makes_gradients(trainer.model)
    trainer.train()
    assert {state["step"] for state in trainer.optimizer.state.values()} == {4}
    assert_backward_only_makes_gradients(trainer.model)


def test_hooks_can_be_removed_after_an_interruption(tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise InterruptedError

    trainer = trainer_for("galore_adamw", tmp_path, in_backward=True)
    trainer.add_callback(Interrupt())
    with pytest.raises(InterruptedError):
        trainer.train()
    trainer.pop_callback(altopt.hf.StepInBackward).remove()
    assert_backward_only_makes_gradients(trainer.model)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"max_grad_norm": 1.0}, "set max_grad_norm=0"),
        ({"gradient_accumulation_steps": 2, "options": {"residual": True}}, "residual=True needs the whole gradient"),
        ({}, "train in bf16"),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(tmp_path, settings, advice):
    trainer = trainer_for("galore_adamw", tmp_path, in_backward=True, **settings)
    if not settings:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # As fp16=True does on a GPU.
    with pytest.raises(ValueError, match=advice):
        trainer.train()
    assert torch.equal(weights(trainer.model), weights(llama()))
