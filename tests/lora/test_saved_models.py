"""Experts in Hugging Face models: their masks, their saved folders, and taking them out."""

import copy
import gc
import json
import logging
import pickle
import weakref

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn

import altopt
from altopt.lora import load_balancing_loss, load_moe_lora, remove_moe_lora, save_moe_lora
from tests.hf.trainers import ROWS, llama, trainer_for, weights


def with_experts(model, targets=("q_proj", "v_proj")):
    altopt.add_moe_lora(model, targets, num_experts=4, top_k=3, alpha=5)
    for param in (param for param in model.parameters() if param.requires_grad):
        nn.init.normal_(param, std=0.2)
    return model.eval()


def test_a_trainers_model_and_checkpoints_come_back_with_their_experts_and_head(tmp_path):
    model = with_experts(llama())
    model.lm_head.requires_grad_()
    trainer = trainer_for("scaled_adamw", tmp_path, model=model, max_steps=2, save_strategy="steps")
    trainer.train()
    trainer.save_model(tmp_path / "final")
    model.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    for folder in (tmp_path / name for name in ("final", "checkpoint-2", "shards")):
        for base in (llama(), with_experts(llama()), hf.AutoModelForCausalLM.from_pretrained(folder)):
            assert torch.equal(load_moe_lora(base, folder).eval()(ROWS).logits, model.eval()(ROWS).logits)


def test_from_pretrained_alone_is_not_silent(tmp_path, caplog, monkeypatch):
    with_experts(llama()).save_pretrained(tmp_path)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    config = hf.AutoModelForCausalLM.from_pretrained(tmp_path).config
    assert "moe_lora.lora_A" in caplog.text
    assert "load_moe_lora" in config.altopt_moe_lora["note"]


def llava():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = hf.CLIPVisionConfig(image_size=8, patch_size=4, **sizes), hf.LlamaConfig(vocab_size=32, **sizes)
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=parts[0], text_config=parts[1]))


def test_a_model_that_is_saved_under_older_names(tmp_path):
    (model := with_experts(llava())).save_pretrained(tmp_path)
    assert torch.equal(weights(load_moe_lora(llava(), tmp_path)), weights(model))


@pytest.mark.parametrize("build", [llama, llava])
def test_a_resumed_trainer_has_the_experts_and_the_head(tmp_path, build):
    def trained(**resume):
        model = copy.deepcopy(altopt.add_moe_lora(build(), ["q_proj"]))
        model.lm_head.requires_grad_()
        trainer_for("scaled_adamw", tmp_path, model=model, max_steps=3, save_strategy="steps", save_steps=2).train(
            **resume
        )
        return weights(model)

    assert torch.equal(trained(), trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2")))


def test_weights_that_only_from_pretrained_can_read_are_not_left_behind(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 8}
    model = with_experts(hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=32, **sizes)))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"experts\.0.*use from_pretrained"):
        load_moe_lora(hf.MixtralForCausalLM(model.config), tmp_path)
    assert torch.equal(
        weights(load_moe_lora(hf.MixtralForCausalLM.from_pretrained(tmp_path), tmp_path)), weights(model)
    )


def test_a_frozen_head_that_was_drawn_at_random_comes_back_with_the_experts(tmp_path):
    llama().save_pretrained(tmp_path)
    model, other = (hf.AutoModelForSequenceClassification.from_pretrained(tmp_path) for _ in range(2))
    assert not torch.equal(model.score.weight, other.score.weight)
    save_moe_lora(with_experts(model), path := tmp_path / "experts.safetensors")
    assert torch.equal(load_moe_lora(other, path)(ROWS[:1]).logits, model(ROWS[:1]).logits)
    assert not other.score.weight.requires_grad
    load_moe_lora(llama(), path)  # A model without that head has no use for it.


@pytest.mark.parametrize(
    "copied", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_model_is_freed_after_a_checkpointed_pass_with_no_backward(copied):
    model = copied(with_experts(llama())).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model(ROWS, use_cache=False)
    weight = weakref.ref(model.model.layers[0].self_attn.q_proj.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_copy_of_one_layer_holds_no_other():
    few, many = (with_experts(llama(num_hidden_layers=depth)).model.layers[0].self_attn.q_proj for depth in (1, 8))
    assert len(pickle.dumps(many)) < len(pickle.dumps(few)) + 8 * 1000  # Each block adds its frozen weights' names.


def test_experts_that_were_added_to_the_body(tmp_path):
    with_experts((model := llama()).model)
    model.save_pretrained(tmp_path)
    assert torch.equal(weights(load_moe_lora(llama(), tmp_path)), weights(model))


def test_experts_do_not_train_where_peft_would_save_none():
    lora = peft.LoraConfig(target_modules=["k_proj"])
    (with_adapter := llama()).add_adapter(lora)
    prompted = peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for model in (llama("scaled"), llama("scaled").get_base_model().model, with_adapter, prompted):
        with pytest.raises(ValueError, match="merge_and_unload"):
            altopt.add_moe_lora(model, "all-linear")
    wrapped_later = peft.get_peft_model(with_experts(llama()), lora)
    with pytest.raises(ValueError, match="merge_and_unload"):
        altopt.lora_param_groups(wrapped_later.requires_grad_())


def test_a_file_of_experts_on_a_peft_model_is_served_there_and_trains_once_that_is_merged(tmp_path):
    model, path = with_experts(llama()), tmp_path / "experts.safetensors"
    save_moe_lora(model, path)
    with safetensors.safe_open(path, "pt") as file:
        described = json.loads(file.metadata()["altopt.moe_lora"])
    layers = {f"base_model.model.{name}.base_layer": each for name, each in described["layers"].items()}
    tensors = {
        f"base_model.model.{key.replace('moe_lora', 'base_layer.moe_lora')}": tensor.clone()
        for key, tensor in safetensors.torch.load_file(path).items()
    }
    safetensors.torch.save_file(tensors, path, {"altopt.moe_lora": json.dumps({"format_version": 1, "layers": layers})})
    served, merged = load_moe_lora(llama("scaled"), path), load_moe_lora(llama("scaled").merge_and_unload(), path)
    for each in (served, merged):
        assert torch.equal(each(ROWS).logits, model(ROWS).logits)
    assert len(altopt.lora_param_groups(merged)[0]["params"]) == 8
    with pytest.raises(ValueError, match="merge_and_unload"):
        altopt.lora_param_groups(served)


def test_a_folder_without_the_options_loads_into_a_model_that_has_its_experts(tmp_path):
    (model := with_experts(llama())).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["altopt_moe_lora"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="call add_moe_lora as in training"):
        load_moe_lora(llama(), tmp_path)
    again = altopt.add_moe_lora(llama(), ["q_proj", "v_proj"], num_experts=4, top_k=3, alpha=5)
    assert torch.equal(weights(load_moe_lora(again, tmp_path)), weights(model))


def test_a_folder_that_does_not_fit_changes_nothing(tmp_path):
    llama().save_pretrained(tmp_path / "plain")
    with_experts(llama(intermediate_size=40)).save_pretrained(tmp_path / "other")
    for folder, cause in [
        ("plain", "saved without experts"),
        ("other", "is of shape"),
        ("", "has no model.safetensors"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            load_moe_lora(model := llama(), tmp_path / folder)
        assert torch.equal(weights(model), weights(llama()))


@pytest.mark.parametrize("copied", [False, True])
def test_removing_leaves_the_model_as_it_was(copied):
    plain, model = llama(), llama()
    for each in (plain, model):
        each.lm_head.requires_grad_(False)
    original = with_experts(with_experts(model), ["mlp"])
    before = original(ROWS).logits
    model = remove_moe_lora(copy.deepcopy(original) if copied else original)
    assert torch.equal(model(ROWS).logits, plain(ROWS).logits)
    assert [(n, p.requires_grad) for n, p in model.named_parameters()] == [
        (n, p.requires_grad) for n, p in plain.named_parameters()
    ]
    assert model.config.to_dict() == plain.config.to_dict()
    assert not copied or torch.equal(original(ROWS).logits, before)
    with pytest.raises(ValueError, match="no expert adapters"):
        remove_moe_lora(model)


def test_every_entry_of_a_mask_but_0_counts_once():
    model, mask = with_experts(llama()), torch.tensor([[1, 1, 2, 3, 3, 0]])
    model(ROWS[:1, :6])
    assert load_balancing_loss(model, mask) == load_balancing_loss(model, mask.bool()) != load_balancing_loss(model)
    with pytest.raises(ValueError, match="an encoder and a decoder"):
        load_balancing_loss(model, mask, mask)


@pytest.mark.parametrize("length", [5, 8])
def test_each_stack_of_a_t5_takes_its_own_mask(length):
    config = hf.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model = with_experts(hf.T5ForConditionalGeneration(config), ["q", "v", "lm_head"])
    model(ROWS[:1, :6], decoder_input_ids=ROWS[1:2, :3])
    without_padding = load_balancing_loss(model)
    masks = (torch.arange(8) < 6)[None], (torch.arange(length) < 3)[None]
    model(ROWS[:1, :8], masks[0], ROWS[1:2, :length], masks[1])
    torch.testing.assert_close(load_balancing_loss(model, *masks), without_padding)
