"""`install` and `attach`."""

import logging
import sys

import pytest
import torch
import transformers
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

import altopt.hf
from tests.hf.trainers import DATA, Replay, arguments, llama, logged, tokenizer, trained, weights

SETTINGS = {"adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "warmup_steps": 2}


@pytest.fixture
def installed(monkeypatch):
    for peer in ("galore_torch", "bitsandbytes"):
        monkeypatch.setitem(sys.modules, peer, None)
    with altopt.hf.install() as handle:
        yield handle


def by_name(folder, optim, optim_args=None, model=None, **changes):
    args = arguments(folder, optim=optim, optim_args=optim_args, **SETTINGS | changes)
    return Trainer(model or llama(), args, train_dataset=DATA)


def by_argument(folder, name, options, callback=None, **changes):
    args = arguments(folder, **SETTINGS | changes)
    choice = altopt.hf.optimizer(name, args, **options)
    return Trainer(
        llama(), args, train_dataset=DATA, optimizer_cls_and_kwargs=choice, callbacks=callback and [callback()]
    )


LOW_RANK, IN_BACKWARD = altopt.hf.LowRankBackward, altopt.hf.StepInBackward


@pytest.mark.parametrize(
    ("optim", "optim_args", "clip", "name", "options", "callback"),
    [
        ("galore_adamw", "rank=8, scale=0.5", 1, "galore_adamw", {"rank": 8, "scale": 0.5}, None),
        ("galore_adamw_8bit", " rank = 8,min_8bit_size=1e2,", 1, None, {"rank": 8, "min_8bit_size": 100}, None),
        ("galore_adamw_8bit", "rank=8,low_rank_backward=True", 0.1, None, {"rank": 8}, LOW_RANK),
        ("galore_adamw_layerwise", "rank=8", 0.1, "galore_adamw", {"rank": 8}, LOW_RANK),
        ("galore_adamw_8bit_layerwise", "rank=8", 0, "galore_adamw_8bit", {"rank": 8}, IN_BACKWARD),
        ("adamw_8bit", "min_8bit_size=128", 1, None, {"min_8bit_size": 128}, None),
        ("adamw_bnb_8bit", None, 1, "adamw_8bit", {}, None),
        ("paged_adamw_8bit", None, 1, "adamw_8bit", {"is_paged": True}, None),
        ("adamw_8bit", "method=muon,state_bits=4", 1, "muon", {"state_bits": 4}, None),
        ("galore_adamw", "method=muon", 1, "muon", {"state_bits": 32}, None),
    ],
)
@pytest.mark.usefixtures("installed")
def test_the_trainers_names_build_ours_and_resume(tmp_path, optim, optim_args, clip, name, options, callback):
    shared = {"max_grad_norm": clip, "gradient_accumulation_steps": 2, "max_steps": 4}
    expected = by_argument(tmp_path, name or optim, options, callback, **shared)
    ours = by_name(tmp_path, optim, optim_args, save_strategy="steps", save_steps=2, **shared)
    assert torch.equal(trained(ours), trained(expected))
    assert logged(ours, "grad_norm") == logged(expected, "grad_norm")  # It tells the backward passes apart.
    assert type(ours.optimizer.optimizer) is type(expected.optimizer.optimizer)
    assert ours.optimizer.state_dict()["param_groups"] == expected.optimizer.state_dict()["param_groups"]
    resumed = by_name(tmp_path, optim, optim_args, **shared)
    assert torch.equal(trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), weights(ours.model))


@pytest.mark.parametrize("targets", [["attn", "mlp"], ["o"], "all-linear", r".*\.0\..*_proj"], ids=str)
def test_optim_target_modules_mean_what_they_mean_to_the_trainer(tmp_path, targets):
    def projected():
        trainer = by_name(tmp_path, "galore_adamw", "rank=4", optim_target_modules=targets)
        params = {
            p for group in trainer.create_optimizer().param_groups if group.get("rank") == 4 for p in group["params"]
        }
        return {name for name, param in trainer.model.named_parameters() if param in params}

    theirs = projected()
    with altopt.hf.install():
        assert projected() == theirs


def test_it_logs_what_it_built_and_can_be_undone(tmp_path, caplog):
    before = by_name(tmp_path, "galore_adamw_layerwise", "rank=8", max_steps=1)
    with altopt.hf.install() as handle, caplog.at_level(logging.INFO, "altopt"):
        assert altopt.hf.install() is handle
        callbacks = list(before.callback_handler.callbacks)
        before.train()
        assert before.callback_handler.callbacks == callbacks
    assert "galore_adamw trains 19,616 weights in float32, 88.7% of them projected at rank 8" in caplog.text
    assert "step_in_backward is on" in caplog.text
    handle.remove()
    assert Trainer.get_optimizer_cls_and_kwargs(arguments(tmp_path, optim="adamw_8bit"))[0].__module__.startswith(
        "bits"
    )


@pytest.mark.usefixtures("installed")
def test_other_names_and_callers_without_a_model(tmp_path):
    assert type(by_name(tmp_path, "adamw_torch").create_optimizer()) is torch.optim.AdamW
    build, keywords = Trainer.get_optimizer_cls_and_kwargs(arguments(tmp_path, optim="adamw_8bit", **SETTINGS))
    assert (build, keywords) == (altopt.AdamW8bit, {"lr": 1e-2, "betas": (0.7, 0.9), "eps": 1e-4})


@pytest.mark.parametrize(
    ("optim", "optim_args", "cause"),
    [
        ("galore_adamw", "rnak=8", "no option 'rnak'"),
        ("galore_adamw", "rank:8", "'rank:8' is none"),
        ("galore_adamw", "rank=8 scale=1", "commas between"),
        ("galore_adamw", "rank=8,rank=4", "rank twice"),
        ("galore_adamw", "rank=eight", "rank must be an integer"),
        ("galore_adamw", "method=lion", "method must be one of"),
        ("galore_adamw", "low_rank_backward=maybe", "low_rank_backward must be one of"),
        ("galore_adamw", "low_rank_backward=1,step_in_backward=1", "cannot be combined"),
        ("galore_adamw_layerwise", "rank=8,residual=true", "global-norm clipping"),
        ("adamw_8bit", "rank=8", "no option 'rank'"),
        ("adamw_8bit", "low_rank_backward=true", "projects nothing"),
        ("adamw_torch", "method=muon", "would be ignored"),
    ],
)
@pytest.mark.usefixtures("installed")
def test_a_bad_option_is_an_error_before_any_step(tmp_path, optim, optim_args, cause):
    trainer = by_name(tmp_path, optim, optim_args, max_grad_norm=1)
    with pytest.raises((TypeError, ValueError), match=cause):
        trainer.train()
    assert torch.equal(weights(trainer.model), weights(llama()))


def t5_trainer(folder, **changes):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 32,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0.0,
    }
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))
    return Seq2SeqTrainer(model, arguments(folder, Seq2SeqTrainingArguments, **changes), train_dataset=DATA)


def dpo_trainer(folder, **changes):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    rows = [{"prompt": f"{n} {n + 1}", "chosen": f" {n + 2} {n + 3}", "rejected": f" {n} 1 7"} for n in range(1, 21)]
    args = arguments(folder, DPOConfig, bf16=False, **changes)
    return DPOTrainer(llama(), llama(), args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer())


@pytest.mark.parametrize("build", [t5_trainer, dpo_trainer])
@pytest.mark.parametrize("low_rank", [False, True])
def test_attach_gives_a_plain_loops_update_and_resumes(tmp_path, build, low_rank):
    options = {"rank": 8, "update_proj_gap": 4, "scale": 1.0}

    def attached(**changes):
        trainer = build(tmp_path, max_grad_norm=0.5, **changes)
        return altopt.hf.attach(trainer, "galore_adamw", low_rank_backward=low_rank, **options)

    ours = attached(save_strategy="steps", save_steps=3)
    replay = Replay(ours)
    result = trained(ours)
    replay.assert_a_plain_loop_gives(result, build(tmp_path, max_grad_norm=0.5), low_rank, **options)
    assert torch.equal(trained(attached(), resume_from_checkpoint=str(tmp_path / "checkpoint-3")), result)


def test_attach_keeps_a_subclasss_choice_of_what_decays_and_the_last_call_counts(tmp_path):
    class OnlyTheHeadDecays(Trainer):
        def get_decay_parameter_names(self, model):
            return ["lm_head.weight"]

    trainer = OnlyTheHeadDecays(llama(), arguments(tmp_path))
    optimizer = altopt.hf.attach(altopt.hf.attach(trainer, "galore_adamw"), "muon").create_optimizer()
    assert type(optimizer) is altopt.Muon
    assert [group["param_names"] for group in optimizer.param_groups if group["weight_decay"]] == [["lm_head.weight"]]
    with pytest.raises(ValueError, match="has an optimizer already"):
        altopt.hf.attach(trainer, "muon")
    assert type(by_name(tmp_path, "adamw_torch").create_optimizer()) is torch.optim.AdamW


def test_a_subclass_that_asks_the_class_and_passes_bare_parameters(tmp_path):
    class LikeLlava(Trainer):
        def create_optimizer(self, model=None):
            build, keywords = Trainer.get_optimizer_cls_and_kwargs(self.args)
            return build(self.model.parameters(), **keywords | {"lr": 0.5})

    optimizer = altopt.hf.attach(LikeLlava(llama(), arguments(tmp_path)), "galore_adamw", rank=4).create_optimizer()
    assert [(group.get("rank"), group["lr"]) for group in optimizer.param_groups] == [(None, 0.5), (4, 0.5)]


def test_both_ways_in_make_the_same_groups_without_decay_too(tmp_path):
    first = by_argument(tmp_path, "galore_adamw_8bit", {"rank": 4}, weight_decay=0.0)
    second = altopt.hf.attach(by_name(tmp_path, "adamw_torch", weight_decay=0.0), "galore_adamw_8bit", rank=4)
    assert first.create_optimizer().state_dict() == second.create_optimizer().state_dict()


def test_a_subclass_that_builds_its_own_optimizer_is_stopped(tmp_path):
    class Stubborn(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    def trainer(**changes):
        return Stubborn(model, arguments(tmp_path, max_steps=1, **changes), train_dataset=DATA)

    model = llama()
    with pytest.raises(ValueError, match="of its own, SGD"):
        altopt.hf.attach(trainer(), "muon").train()
    for options, changes in (({}, {"optim": "adamw_8bit"}), ({"rank": 4}, {})):
        with altopt.hf.install(**options), pytest.raises(ValueError, match="of its own, SGD"):
            trainer(**changes).train()
    assert torch.equal(weights(model), weights(llama()))


def test_step_in_backward_by_hand_learns_of_the_trainers_clipping(tmp_path):
    model = llama()
    altopt.step_in_backward(optimizer := altopt.AdamW8bit(model.parameters()))
    with pytest.raises(ValueError, match="global-norm clipping"):
        Trainer(model, arguments(tmp_path, max_grad_norm=1), train_dataset=DATA, optimizers=(optimizer, None)).train()
    assert torch.equal(weights(model), weights(llama()))
