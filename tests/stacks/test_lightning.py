import sys

import lightning
import pytest
import pytorch_lightning
import torch
import yaml
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import altopt
from altopt.lightning import GaLore, LowRankBackward, StepInBackward
from tests.distributed.ranks import run_ranks
from tests.head.models import Formed
from tests.hf.trainers import ROWS, distance, llama, weights

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"accelerator": "cpu"}
PROJECTION = {"rank": 8, "update_proj_gap": 3, "scale": 1.0}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::UserWarning:pytorch_lightning")


class Training:
    def training_step(self, ids, _):
        return self.model(ids, labels=ids).loss

    def train_dataloader(self):
        return DataLoader(ROWS, 4)

    def configure_optimizers(self):
        optimizer = GaLore(self.parameters(), 1e-2, **PROJECTION)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Module(Training, lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()


class OlderModule(Training, pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()


def plain_loop(windows, clip=None, low_rank=False, build=None):
    """`windows` has each epoch's number of batches in a step."""
    model = llama()
    optimizer = build(model) if build else altopt.AdamW8bit(altopt.galore_param_groups(model, **PROJECTION), 1e-2)
    if low_rank:
        altopt.low_rank_backward(model, optimizer)
    for window in windows:
        for rows in ROWS.split(4 * window):
            for ids in rows.split(4):
                (model(ids, labels=ids).loss / window).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.5
    return weights(model)


@pytest.mark.parametrize(("package", "module"), [(lightning, Module), (pytorch_lightning, OlderModule)])
@pytest.mark.parametrize(("callback", "clip"), [(None, 0.5), (LowRankBackward, 0.5), (StepInBackward, None)])
def test_it_is_a_plain_loop_and_resumes_bit_for_bit(tmp_path, package, module, callback, clip):
    def fitted(epochs, **keywords):
        settings = {"accumulate_grad_batches": 2, "gradient_clip_val": clip, "callbacks": callback and [callback()]}
        trainer = package.Trainer(max_epochs=epochs, **settings, **QUIET)
        trainer.fit(module(), **keywords)
        return trainer

    whole = fitted(2).lightning_module
    assert distance(weights(whole), plain_loop([2, 2], clip, callback is LowRankBackward), weights(llama())) < 1e-3
    fitted(1).save_checkpoint(tmp_path / "half.ckpt")
    assert torch.equal(weights(fitted(2, ckpt_path=tmp_path / "half.ckpt").lightning_module), weights(whole))
    whole.training_step(ROWS, 0).backward()
    assert {type(param.grad) for param in whole.parameters()} == {torch.Tensor}


def test_a_schedule_of_accumulation_is_followed():
    callbacks = [StepInBackward(), GradientAccumulationScheduler({0: 1, 1: 3})]
    lightning.Trainer(max_epochs=2, callbacks=callbacks, **QUIET).fit(module := Module())
    assert distance(weights(module), plain_loop([1, 3]), weights(llama())) < 1e-3


class ByHand(Module):
    def configure_optimizers(self):
        altopt.step_in_backward(optimizer := altopt.AdamW8bit(self.parameters()))
        return optimizer


@pytest.mark.parametrize(
    ("module", "settings", "cause"),
    [
        (Module, {"callbacks": [StepInBackward()], "gradient_clip_val": 1}, "global-norm clipping"),
        (Module, {"callbacks": [StepInBackward()], "plugins": [MixedPrecision("16-mixed", "cpu")]}, "GradScaler"),
        (
            Module,
            {"callbacks": [LowRankBackward()], "gradient_clip_val": 1, "gradient_clip_algorithm": "value"},
            "value",
        ),
        (ByHand, {"gradient_clip_val": 1}, "global-norm clipping"),
        (ByHand, {"accumulate_grad_batches": 4}, r"accumulates 4 batches.*altopt\.lightning\.StepInBackward"),
    ],
)
def test_what_cannot_work_is_refused_before_a_step(module, settings, cause):
    with pytest.raises(ValueError, match=cause):
        lightning.Trainer(max_epochs=1, **settings, **QUIET).fit(built := module())
    assert torch.equal(weights(built), weights(llama()))


@pytest.mark.parametrize("build", [lambda params: GaLore(params, rank=4), altopt.lightning.Muon])
def test_a_layer_that_thaws_later_trains(build):
    model = llama()
    block = model.model.layers[0].requires_grad_(False)
    optimizer, before = build(model.parameters()), weights(block)
    assert not any(param.requires_grad for param in block.parameters())
    block.requires_grad_()
    model(ROWS, labels=ROWS).loss.backward()
    optimizer.step()
    assert (weights(block) != before).all()


def test_a_list_of_parameters_is_refused():
    with pytest.raises(TypeError, match=r"the model or model\.parameters\(\) itself, not a list"):
        GaLore(list(llama().parameters()))


class Unconfigured(lightning.LightningModule):
    training_step, train_dataloader = Training.training_step, Training.train_dataloader

    def __init__(self):
        super().__init__()
        self.model = llama()


@pytest.mark.parametrize("name", ["GaLore", "Muon"])
def test_a_yaml_file_names_the_optimizer(tmp_path, monkeypatch, name):
    def build(model):
        if name == "Muon":
            return altopt.Muon(altopt.muon_param_groups(model), 1e-2, 0.3, state_bits=4)
        return altopt.AdamW8bit(altopt.galore_param_groups(model, **PROJECTION), 1e-2, (0.8, 0.9), weight_decay=0.3)

    options = {"state_bits": 4} if name == "Muon" else PROJECTION | {"betas": [0.8, 0.9]}
    callbacks = [{"class_path": "altopt.lightning.LowRankBackward"}] * (name == "GaLore")
    config = {
        "optimizer": {
            "class_path": f"altopt.lightning.{name}",
            "init_args": {"lr": "1e-2", "weight_decay": 0.3, **options},
        },
        "lr_scheduler": {"class_path": "ExponentialLR", "init_args": {"gamma": 0.5}},
        "trainer": QUIET | {"max_epochs": 2, "callbacks": callbacks, "default_root_dir": str(tmp_path)},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", str(tmp_path / "run.yaml")])
    assert torch.equal(weights(LightningCLI(Unconfigured).model), plain_loop([1, 1], None, name == "GaLore", build))


class Halves(Module):
    def train_dataloader(self):
        return (ids.chunk(2)[self.global_rank] for ids in ROWS.split(4))


def under_ddp():
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    settings = {"strategy": "ddp", "devices": 2, "plugins": [TorchElasticEnvironment()], "gradient_clip_val": 0.5}
    lightning.Trainer(max_epochs=1, callbacks=[LowRankBackward()], **settings, **QUIET).fit(module := Halves())
    return weights(module)


def test_the_low_rank_backward_pass_under_ddp():
    results = run_ranks(2, under_ddp)
    assert torch.equal(*results)
    assert distance(results[0], plain_loop([1], 0.5, low_rank=True), weights(llama())) < 1e-3


class Prepared(Module):
    def configure_optimizers(self):
        optimizer = altopt.lightning.prepare(self, 1e-2, rank=8, update_proj_gap=3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def prepared_by_hand(model):
    return altopt.prepare(model, 1e-2, rank=8, update_proj_gap=3)


def test_prepare_is_the_plain_loops_and_a_second_fit_resumes(tmp_path):
    def fitted(epochs, **keywords):
        trainer = lightning.Trainer(max_epochs=epochs, accumulate_grad_batches=2, gradient_clip_val=0.5, **QUIET)
        trainer.fit(module, **keywords)
        return trainer

    module = Prepared()
    fitted(1).save_checkpoint(tmp_path / "saved.ckpt")
    fitted(2, ckpt_path=tmp_path / "saved.ckpt")
    resumed, module = weights(module), Prepared()
    fitted(2)
    assert torch.equal(resumed, weights(module))
    assert distance(resumed, plain_loop([2, 2], 0.5, build=prepared_by_hand), weights(llama())) < 1e-3


def test_prepare_fuses_the_head_of_the_model_inside():
    with Formed(32) as formed:
        lightning.Trainer(max_epochs=1, precision="bf16-mixed", **QUIET).fit(Prepared())
    assert formed.products
    assert not formed.has_logits


@pytest.mark.filterwarnings("ignore:.*will be overridden")
def test_a_cli_file_names_prepare_with_any_option(tmp_path, monkeypatch):
    optimizer = {"class_path": "altopt.lightning.prepare", "init_args": {"lr": 1e-2, "rank": 8, "update_proj_gap": 3}}
    (file := tmp_path / "config.yaml").write_text(
        yaml.dump({"optimizer": optimizer, "trainer": QUIET | {"max_epochs": 1}})
    )
    monkeypatch.setattr(sys, "argv", ["train.py"])
    cli = LightningCLI(
        Module, args=["fit", "--config", str(file)], save_config_callback=None, seed_everything_default=False
    )
    assert torch.equal(weights(cli.model), plain_loop([1], build=prepared_by_hand))
