from unittest import mock

import pytest
import torch
from transformers import Trainer

import altopt.hf
from tests.hf.trainers import DATA, arguments, distance, llama, logged, trained, trainer_for, weights

GALORE = {
    "optim": "galore_adamw",
    "optim_target_modules": ["attn", "mlp"],
    "optim_args": "rank=8, update_proj_gap=9, scale=0.5",
}


@pytest.mark.parametrize(
    ("peer", "name", "tolerance"),
    [
        ({"optim": "adamw_torch"}, "adamw_8bit", 0.02),
        ({"optim": "adamw_8bit"}, "adamw_8bit", 0.05),
        (GALORE, "galore_adamw", 1e-3),
    ],
)
@pytest.mark.filterwarnings("ignore:This implementation of AdamW is deprecated")
def test_a_run_of_the_trainers_own_optimizer_continues(tmp_path, monkeypatch, peer, name, tolerance):
    # The Trainer leaves its 32-bit overrides in this singleton, where later optimizers would find them.
    monkeypatch.setattr("bitsandbytes.optim.GlobalOptimManager._instance", None)

    def model():
        return llama(intermediate_size=128)  # Large enough for bitsandbytes to use 8 bits.

    old = Trainer(model(), arguments(tmp_path, save_strategy="steps", save_steps=3, **peer), train_dataset=DATA)
    expected = trained(old)
    new = trainer_for(name, tmp_path, model=model())
    source = tmp_path / "checkpoint-3"
    untouched = (source / "optimizer.pt").read_bytes()
    got = trained(new, resume_from_checkpoint=altopt.hf.convert_checkpoint(new, source, tmp_path / "converted"))
    assert distance(got, expected, weights(type(old.model).from_pretrained(source))) < tolerance
    assert logged(new, "learning_rate") == logged(old, "learning_rate")
    assert (source / "optimizer.pt").read_bytes() == untouched
    with pytest.raises(FileExistsError):
        altopt.hf.convert_checkpoint(new, source, source)


def test_a_checkpoint_that_does_not_fit_leaves_nothing_behind(tmp_path):
    trained(Trainer(llama(), arguments(tmp_path, save_strategy="steps", max_steps=1), train_dataset=DATA))
    new, source = trainer_for("galore_adamw", tmp_path), tmp_path / "checkpoint-1"
    with pytest.raises(ValueError, match="not projected in the checkpoint"):
        altopt.hf.convert_checkpoint(new, source, tmp_path / "converted")
    assert list(tmp_path.iterdir()) == [source]
    with pytest.raises(ValueError, match="not saved by altopt"):
        new.train(resume_from_checkpoint=str(source))


def test_a_conversion_that_fails_while_writing_can_be_repeated(tmp_path):
    trained(Trainer(llama(), arguments(tmp_path, save_strategy="steps", max_steps=1), train_dataset=DATA))
    new, source = trainer_for("adamw_8bit", tmp_path), tmp_path / "checkpoint-1"
    with mock.patch("torch.save", side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        altopt.hf.convert_checkpoint(new, source, tmp_path / "converted")
    assert list(tmp_path.iterdir()) == [source]
    altopt.hf.convert_checkpoint(new, source, tmp_path / "converted")
    assert {file.name for file in (tmp_path / "converted").iterdir()} == {file.name for file in source.iterdir()}


def test_groups_that_shapes_do_not_tell_apart(tmp_path):
    def model():
        built = llama()
        built.model.layers[0].register_parameter("scale", torch.nn.Parameter(torch.zeros(32)))  # It decays.
        built.model.layers[0].register_forward_hook(lambda block, _, output: output + block.scale)
        return built

    old = Trainer(model(), arguments(tmp_path, save_strategy="steps", max_steps=2), train_dataset=DATA)
    old.train()
    new = trainer_for("adamw_8bit", tmp_path, model=model(), options={"min_8bit_size": 10**6})
    with pytest.warns(altopt.AltoptWarning, match="weight_decay"):  # Ours decays no vector.
        altopt.hf.convert_checkpoint(new, tmp_path / "checkpoint-2", tmp_path / "converted")
    for theirs, ours in zip(old.model.parameters(), new.model.parameters(), strict=True):
        assert torch.equal(new.optimizer.state[ours]["exp_avg"], old.optimizer.state[theirs]["exp_avg"])
    with pytest.raises(ValueError, match="and order has 0"):
        altopt.hf.convert_checkpoint(new, tmp_path / "checkpoint-2", tmp_path / "other", order=[])
