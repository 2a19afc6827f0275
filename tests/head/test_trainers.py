"""The fused head in the Trainer, and in TRL's trainers in place of their own."""

import logging
import runpy
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import Trainer

import altopt.hf
from altopt import _compat
from altopt.head import chunks
from altopt.head.handle import fused_heads_in
from tests.head.models import Formed, assert_like_its_own, batch
from tests.head.test_losses import LABELLED, with_bias_and_cap
from tests.hf.trainers import DATA, ROWS, arguments, distance, llama, logged, tokenizer, trained, weights
from tests.low_rank.models import VOCABULARY, galore, language_model, run
from tests.training import relative_error

trl = pytest.importorskip("trl", "1.20", "an older TRL keeps its own head")
utils = pytest.importorskip(_compat.TRL_MODULE)

SETTINGS = {"max_steps": 3, "gradient_accumulation_steps": 2, "adam_epsilon": 1e-3}
TEXTS = [" ".join(map(str, row)) for row in (1 + ROWS % 31).tolist()]


def plain(folder):
    return Trainer(llama(vocab_size=VOCABULARY), arguments(folder, **SETTINGS), train_dataset=DATA)


def sft(folder, **changes):
    rows = [{"prompt": text[: text.index(" ", 12)], "completion": text[text.index(" ", 12) :]} for text in TEXTS]
    args = arguments(folder, trl.SFTConfig, bf16=False, **SETTINGS, **changes)
    model = llama(vocab_size=VOCABULARY)
    return trl.SFTTrainer(model, args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer())


def dpo(folder):
    rows = [{"prompt": "1 2 3", "chosen": f" {text}", "rejected": f" {text[::-1]}"} for text in TEXTS]
    args, models = (
        arguments(folder, trl.DPOConfig, bf16=False, **SETTINGS),
        [llama(vocab_size=VOCABULARY) for _ in "12"],
    )
    return trl.DPOTrainer(*models, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer())


def grpo(folder):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    options = {"num_generations": 4, "max_completion_length": 5, "temperature": 0.7, "bf16": False}
    args, rows = arguments(folder, trl.GRPOConfig, **options, **SETTINGS), Dataset.from_dict({"prompt": TEXTS})
    return trl.GRPOTrainer(llama(vocab_size=VOCABULARY), reward, args, rows, processing_class=tokenizer())


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "build",
    [plain, sft, lambda folder: sft(folder, packing=True, max_length=40, loss_type="dft"), dpo, grpo],
    ids=["Trainer", "SFT", "SFT, packed and weighted", "DPO", "GRPO"],
)
def test_a_trainer_trains_and_logs_as_with_its_own_head(build, tmp_path, monkeypatch):
    calls, kernel = [], chunks.softmax_gradient
    monkeypatch.setattr(chunks, "softmax_gradient", lambda *job: calls.append(kernel(*job)))
    start = weights((theirs := build(tmp_path)).model)
    expected = trained(altopt.hf.attach(theirs, rank=4, fused_head=False))
    assert not calls
    assert distance(trained(ours := altopt.hf.attach(build(tmp_path), rank=4)), expected, start) < 1e-3
    assert len(calls) >= 3
    for key in ("loss", "grad_norm", "entropy", "mean_token_accuracy", "logits/chosen", "rewards/margins"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-3, abs=1e-5)
    assert not fused_heads_in(ours.model)
    assert _compat.is_trls_function(getattr(utils, _compat.TRL_FUNCTION))


def test_the_log_does_not_claim_the_head_under_label_smoothing(tmp_path, caplog):
    args = arguments(tmp_path, max_steps=1, label_smoothing_factor=0.1)
    with caplog.at_level(logging.INFO, "altopt"):
        altopt.hf.attach(Trainer(llama(), args, train_dataset=DATA)).train()
    assert "keeps its own head, since the Trainer smooths" in caplog.text


def patched(model):
    utils.add_fused_lm_head(model, temperature=0.8, outputs=("log_probs", *_compat.TRL_OUTPUTS))
    return model


def trls_loss(name):
    def loss(model, *_):
        outputs = model(**batch(), fused_lm_head=True)
        figures = outputs.log_sum_sq_probs.mean() + outputs.mean_logits.mean() + outputs.is_top1.sum()
        weighted = (outputs.log_probs * torch.linspace(-1, 2, 15)).mean()
        return (
            figures + {"alike": outputs.loss, "weighted": weighted, "entropy": weighted + outputs.entropy.mean()}[name]
        )

    return loss


@pytest.mark.parametrize("values", [1 << 24, 50 * VOCABULARY])
@pytest.mark.parametrize("name", ["alike", "weighted", "entropy"])
def test_every_output_and_gradient_of_trls_head(name, values, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_VALUES", values)
    formed = assert_like_its_own(patched(with_bias_and_cap()), trls_loss(name))
    assert all(12 * 15 not in shape for shape in formed.products)


@pytest.mark.parametrize(("name", "products"), [("alike", 2), ("weighted", 3)])
def test_a_projected_head_recomputes_only_if_the_tokens_are_weighted(name, products, monkeypatch):
    def train(is_fused):
        model = patched(language_model())
        altopt.low_rank_backward(model, optimizer := galore(model, options={"eps": 1e-4}))
        if is_fused:
            altopt.fuse_head(model)
        moved = run(model, optimizer, 2, loss=trls_loss(name))
        with Formed() as formed:
            trls_loss(name)(model).backward()
        return moved, formed.passes()

    monkeypatch.setattr(chunks, "_CHUNK_VALUES", 50 * VOCABULARY)
    (ours, passes), (theirs, _) = train(True), train(False)
    assert relative_error(ours, theirs) < 1e-3
    assert passes == products * LABELLED


def test_several_scored_tokens_are_left_to_trl():
    def loss(model):
        return model(**batch(), fused_lm_head=True, score_ids=torch.ones(12, 16, 2).long()).score_log_probs.sum()

    assert_like_its_own(patched(language_model()), loss, tolerance=0)


def test_a_padded_vocabulary_is_left_to_trl():
    pytest.importorskip("trl", "1.21", "an older TRL scores the padding too")
    model = language_model()
    model.config.unpadded_vocab_size = int(batch()["input_ids"].max()) + 1
    assert_like_its_own(patched(model), trls_loss("alike"), tolerance=0)


def test_a_change_in_trls_names_costs_only_the_saving(monkeypatch, caplog):
    monkeypatch.setattr(_compat, "TRL_FUNCTION", "_Renamed")
    with caplog.at_level(logging.WARNING, "altopt"):
        assert_like_its_own(patched(language_model()), trls_loss("alike"), tolerance=0)
    assert "TRL keeps its own head" in caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_example_learns_an_answer_from_a_file_of_chats(tmp_path, monkeypatch, capsys, caplog):
    words = tokenizer()
    words.chat_template = (
        "{% for m in messages %}{{ m.content }} {{ '31' if m.role == 'user' else eos_token }} {% endfor %}"
    )
    words.save_pretrained(tmp_path), llama(eos_token_id=0).save_pretrained(tmp_path)
    chat = '{"messages": [{"role": "user", "content": "%s"}, {"role": "assistant", "content": "%s"}]}\n'
    (chats := tmp_path / "chats.jsonl").write_text(chat % ("1 2", "7 8 9") + chat % ("3 4", "5 6"))
    options = ["--model", str(tmp_path), "--question", "1 2", "--lr", "3e-3", "--steps", "40"]
    monkeypatch.setattr(sys, "argv", ["chat.py", str(chats), *options])
    with caplog.at_level(logging.INFO, "altopt"):
        runpy.run_path(str(Path(__file__).parents[2] / "examples/chat.py"))
    assert capsys.readouterr().out.splitlines()[-1] == "7 8 9"
    assert "the fused head is on" in caplog.text
