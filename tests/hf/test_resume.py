"""The Trainer gets back the weights that `save_pretrained` stores under other names and shapes."""

import functools

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import Trainer

import altopt
import altopt.hf
from altopt import _compat
from altopt.models.saved_weights import mend_the_trainer
from tests.hf.trainers import DATA, arguments, trained, weights

SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
MORE = {
    "qwen2_moe": {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "tie_word_embeddings": True},
    "jamba": {"attn_layer_offset": 0, "expert_layer_offset": 0, "use_mamba_kernels": False},
}


def mixture(kind="qwen2_moe"):
    """With more than ten experts, their order is not that of their names."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, num_key_value_heads=1, num_experts=12, num_experts_per_tok=2, **SIZES | MORE[kind]
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def trainer_of(model, folder, **changes):
    args = arguments(folder, max_steps=2, save_strategy="steps", save_steps=1, **changes)
    return Trainer(model, args, train_dataset=DATA, eval_dataset=DATA[:1])


def test_experts_resume_from_a_checkpoint_whose_files_split_them(tmp_path):
    model = mixture("jamba")
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=4000)
    whole = trained(altopt.hf.attach(trainer_of(model, tmp_path), rank=2))
    assert len(list(tmp_path.glob("checkpoint-1/*.safetensors"))) > 2
    again = altopt.hf.attach(trainer_of(mixture("jamba"), tmp_path), rank=2)
    assert torch.equal(trained(again, resume_from_checkpoint=str(tmp_path / "checkpoint-1")), whole)


def test_a_trainer_that_is_only_handed_an_optimizer_resumes_and_loads_its_best_experts(tmp_path, monkeypatch):
    def run(**options):
        for name in (_compat.LOAD_CHECKPOINT, _compat.LOAD_BEST_MODEL):  # As if altopt.hf had never been imported.
            monkeypatch.setattr(Trainer, name, getattr(Trainer, name).__wrapped__)
        mend_the_trainer.cache_clear()
        best = {"load_best_model_at_end": True, "eval_strategy": "steps", "greater_is_better": True}
        trainer = trainer_of(mixture(), tmp_path, **best)
        trainer.optimizer = altopt.AdamW8bit(trainer.model.parameters(), 1e-2)
        result = trained(trainer, **options)
        assert torch.equal(result, saved(1))
        return saved(2)

    def saved(step):
        return weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"checkpoint-{step}"))

    whole = run()
    assert torch.equal(run(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), whole)


def test_a_weight_under_an_unknown_name_is_refused_before_any_is_loaded(tmp_path):
    mixture().save_pretrained(tmp_path)
    saved = {
        name.replace("q_proj", "query"): each + 1 for name, each in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(saved, tmp_path / "model.safetensors")
    trainer = altopt.hf.attach(trainer_of(mixture(), tmp_path))
    with pytest.raises(ValueError, match=r"lacks '.*q_proj\.weight', and the model has no place for its '.*query"):
        trainer.train(resume_from_checkpoint=str(tmp_path))
    assert torch.equal(weights(trainer.model), weights(mixture()))
