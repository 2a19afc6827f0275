import pytest
import torch
import transformers
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses

import altopt.hf
from tests.hf.trainers import Replay, arguments, tokenizer, trained, weights

PAIRS = {"anchor": [f"{n} {n + 1}" for n in range(1, 21)], "positive": [f"{n + 2} {n} 3" for n in range(1, 21)]}
OPTIONS = {"rank": 8, "update_proj_gap": 4, "scale": 1.0}


def cached(model):
    return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)


def trainer_with(loss, folder, columns=PAIRS, **changes):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 32,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    for part in (transformers.BertModel(config), tokenizer()):
        part.save_pretrained(folder / "base")
    model = SentenceTransformer(str(folder / "base"), device="cpu")
    args = arguments(folder, SentenceTransformerTrainingArguments, **changes)
    return SentenceTransformerTrainer(model, args, Dataset.from_dict(columns), loss=loss(model))


@pytest.mark.parametrize("loss", [losses.MultipleNegativesRankingLoss, cached])
@pytest.mark.parametrize("low_rank", [False, True])
def test_attach_gives_a_plain_loops_update_and_resumes(tmp_path, loss, low_rank):
    def attached(**changes):
        trainer = trainer_with(loss, tmp_path, max_grad_norm=0.5, **changes)
        return altopt.hf.attach(trainer, "galore_adamw", low_rank_backward=low_rank, **OPTIONS)

    ours = attached(save_strategy="steps", save_steps=3)
    replay = Replay(ours)
    result = trained(ours)
    replay.assert_a_plain_loop_gives(result, trainer_with(loss, tmp_path, max_grad_norm=0.5), low_rank, **OPTIONS)
    assert torch.equal(trained(attached(), resume_from_checkpoint=str(tmp_path / "checkpoint-3")), result)


def test_the_losss_own_parameters_train_at_their_own_rate(tmp_path):
    columns, changes = PAIRS | {"label": [0, 1] * 10}, {"learning_rate_mapping": {"classifier": 0.5}, "max_steps": 1}
    trainer = trainer_with(
        lambda m: losses.SoftmaxLoss(m, 32, 2),
        tmp_path,
        columns,
        optim="galore_adamw_8bit",
        optim_args="rank=8",
        **changes,
    )
    before = weights(trainer.loss.classifier)
    with altopt.hf.install():
        trainer.train()
    assert type(trainer.optimizer.optimizer) is altopt.AdamW8bit
    assert (weights(trainer.loss.classifier) - before).abs().median() == pytest.approx(0.5, rel=0.05)


def test_a_cached_loss_stops_stepping_during_backward_at_its_second_pass(tmp_path):
    trainer = altopt.hf.attach(trainer_with(cached, tmp_path), "adamw_8bit", step_in_backward=True)
    with pytest.raises(RuntimeError, match="cached losses"):
        trainer.train()
    assert {state["step"] for state in trainer.optimizer.state.values()} == {1}
