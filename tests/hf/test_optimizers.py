import os

import pytest
import torch
from transformers import Trainer

import altopt.hf
from tests.hf.trainers import (
    DATA,
    OPTIONS,
    arguments,
    distance,
    llama,
    loss_of,
    sft_trainer_for,
    trained,
    trainer_for,
    weights,
)

every_optimizer = pytest.mark.parametrize("name", OPTIONS)


def groups_by_name(optimizer):
    return {name: group for group in optimizer.param_groups for name in group["param_names"]}


@every_optimizer
@pytest.mark.parametrize("in_backward", [False, True])
def test_it_learns_and_resumes_bit_for_bit(name, in_backward, tmp_path):
    """In bf16, whose rounding is random; across a refresh; and from the short last window of an epoch."""
    settings = {
        "in_backward": in_backward,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.0 if in_backward else 1,
    }
    whole = trainer_for(
        name, tmp_path, model=llama(name, torch.bfloat16), save_strategy="steps", save_steps=1, **settings
    )
    before = loss_of(whole.model)
    expected = trained(whole)
    assert loss_of(whole.model) < before - 0.02
    for stop in (2, 3):
        resumed = trainer_for(name, tmp_path, model=llama(name, torch.bfloat16), **settings)
        assert torch.equal(trained(resumed, resume_from_checkpoint=str(tmp_path / f"checkpoint-{stop}")), expected)


def test_it_follows_the_trainers_own_adamw(tmp_path):
    settings = {"adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "warmup_steps": 2, "max_grad_norm": 0.5}
    expected = trained(Trainer(llama(), arguments(tmp_path, **settings), train_dataset=DATA))
    ours = trainer_for("adamw_8bit", tmp_path, options={"min_8bit_size": 10**6}, **settings)
    assert distance(trained(ours), expected, weights(llama())) < 2e-3


@every_optimizer
def test_every_argument_reaches_every_group(name, tmp_path):
    trainer = trainer_for(name, tmp_path, adam_beta1=0.7, adam_beta2=0.9, adam_epsilon=1e-4)
    trainer.args.learning_rate = 0.123  # As a hyperparameter search does.
    groups = groups_by_name(trainer.create_optimizer())
    assert groups.keys() == {key for key, param in trainer.model.named_parameters() if param.requires_grad}
    for key, group in groups.items():
        assert group["lr"] == 0.123
        assert group["weight_decay"] == (0.0 if "norm" in key else 0.1)
        is_adam = name != "scaled_sgd" and not group.get("use_muon")
        eps = 1e-6 if name == "scaled_adamw" else 1e-4  # There a hundredth acts as AdamW's does.
        assert not is_adam or (group["betas"], group["eps"]) == ((0.7, 0.9), eps)


@pytest.mark.parametrize("name", ["adamw_8bit", "galore_adamw_8bit", "muon"])
def test_embeddings_keep_fp32_moments_and_biases_do_not_decay(name, tmp_path):
    model = llama(tie_word_embeddings=True, attention_bias=True)
    trainer = trainer_for(name, tmp_path, model=model, max_steps=1)
    trainer.train()
    state, groups = trainer.optimizer.state, groups_by_name(trainer.optimizer)
    assert state[model.lm_head.weight]["exp_avg"].dtype == torch.float32
    assert (
        state[model.model.layers[0].mlp.up_proj.weight]["momentum_buffer" if name == "muon" else "exp_avg"].dtype
        == torch.uint8
    )
    assert groups["model.layers.0.self_attn.q_proj.bias"]["weight_decay"] == 0


@pytest.mark.parametrize(
    ("embeddings", "dtype", "shape"),
    [
        (None, torch.float32, (64, 32)),
        ("fp32", torch.float32, (64, 32)),
        ("8bit", torch.uint8, (64, 32)),
        ("project", torch.uint8, (64, 8)),
    ],
)
def test_the_choice_for_embeddings_sets_their_moments(embeddings, dtype, shape, tmp_path):
    model = llama(vocab_size=64, tie_word_embeddings=True)
    trainer = trainer_for("galore_adamw_8bit", tmp_path, model=model, options={"embeddings": embeddings}, max_steps=1)
    trainer.train()
    moment = trainer.optimizer.state[model.lm_head.weight]["exp_avg"]
    assert (moment.dtype, moment.shape) == (dtype, shape)


def test_lr_is_the_rate_of_the_projected_weights_alone(tmp_path):
    trainer = trainer_for("galore_adamw", tmp_path, options={"lr": 0.5, "embeddings": "project"})
    for key, group in groups_by_name(trainer.create_optimizer()).items():
        assert group["lr"] == (1e-2 if "norm" in key else 0.5)


def test_options_reach_the_groups_and_the_optimizer(tmp_path):
    options = {
        "target_modules": ["mlp"],
        "scale": 0.5,
        "residual": True,
        "residual_limiter": False,
        "backend": "reference",
    }
    trainer = trainer_for("galore_adamw", tmp_path, options=options, max_steps=1)
    trainer.train()
    assert trainer.optimizer.optimizer.backend == "reference"
    for key, group in groups_by_name(trainer.optimizer).items():
        found = [group.get(option) for option in ("rank", "scale", "residual", "residual_limiter")]
        assert found == ([8, 0.5, True, False] if ".mlp." in key else [None] * 4)


@pytest.mark.parametrize("name", ["galore_adamw_8bit", "scaled_adamw"])
def test_sft_trainer(name, tmp_path):
    trainer = sft_trainer_for(name, tmp_path)
    trainer.add_callback(altopt.hf.StepInBackward())
    before = loss_of(trainer.model)
    trainer.train()
    assert type(trainer.optimizer.optimizer).__module__.startswith("altopt")
    assert loss_of(trainer.model) < before - 0.02


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_compiled_model_trains_as_the_eager_one(in_backward, tmp_path):
    settings = {"options": {"target_modules": r"model\.layers\.0\.mlp"}, "in_backward": in_backward, "max_steps": 3}
    expected = trained(trainer_for("galore_adamw", tmp_path, model=llama(num_hidden_layers=1), **settings))
    compiled = torch.compile(llama(num_hidden_layers=1), backend="aot_eager")
    got = trained(trainer_for("galore_adamw", tmp_path, model=compiled, remove_unused_columns=False, **settings))
    assert distance(got, expected, weights(llama(num_hidden_layers=1))) < 1e-3


@pytest.mark.parametrize(
    ("name", "options", "error", "advice"),
    [
        ("galore", {}, ValueError, "must be one of 'galore_muon'"),
        ("galore_adamw_layerwise", {}, ValueError, "StepInBackward"),
        ("galore_adamw", {"step_in_backward": True}, TypeError, "StepInBackward"),
        ("galore_adamw", {"rnak": 8}, TypeError, "no option 'rnak'; it takes rank"),
        ("adamw_8bit", {"rank": 8}, TypeError, "no option 'rank'"),
        ("scaled_sgd", {"lr": 0.1}, TypeError, "set learning_rate"),
    ],
)
def test_an_unknown_name_or_option_is_an_error(tmp_path, name, options, error, advice):
    with pytest.raises(error, match=advice):
        altopt.hf.optimizer(name, arguments(tmp_path), **options)


@pytest.mark.parametrize("unread", [{"optim_args": "rank=8"}, {"optim_target_modules": ["mlp"]}])
def test_the_trainers_own_optimizer_options_are_not_ignored(tmp_path, unread):
    with pytest.raises(ValueError, match="would be ignored"):
        altopt.hf.optimizer("galore_adamw", arguments(tmp_path, **unread))


def test_flattened_parameters_are_refused_and_fsdp2_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # The arguments leave FSDP's settings there.
    with pytest.raises(ValueError, match=r"FSDP1 flattens.*FSDP2"):
        altopt.hf.optimizer("galore_adamw", arguments(tmp_path, fsdp=True, fsdp_config={"version": 1}))
    args = arguments(tmp_path, fsdp=True, fsdp_config={"version": 2})
    factory, options = altopt.hf.optimizer("galore_adamw", args, rank=8)
    wrapped = type("FullyShardedDataParallel", (torch.nn.Sequential,), {})(llama())  # The real one needs a GPU.
    with pytest.raises(ValueError, match=r"FSDP1 flattens.*FSDP2"):
        factory()(wrapped, **options)
    args.deepspeed = {"zero_optimization": {"stage": 2}}
    with pytest.raises(ValueError, match=r"DeepSpeed flattens.*FSDP2"):
        altopt.hf.optimizer("galore_adamw", args)
