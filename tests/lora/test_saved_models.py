"""Experts in Hugging Face models: their masks, their saved folders, and taking them out."""

import copy
import json
import logging

import pytest
import torch
import transformers as hf
from torch import nn

import altopt
from altopt.lora import load_balancing_loss, load_moe_lora, remove_moe_lora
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


def test_a_model_that_is_saved_under_older_names(tmp_path):
    def llava():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        parts = hf.CLIPVisionConfig(image_size=8, patch_size=4, **sizes), hf.LlamaConfig(vocab_size=32, **sizes)
        return hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=parts[0], text_config=parts[1]))

    (model := with_experts(llava())).save_pretrained(tmp_path)
    assert torch.equal(weights(load_moe_lora(llava(), tmp_path)), weights(model))


def test_experts_that_were_added_to_the_body(tmp_path):
    with_experts((model := llama()).model)
    model.save_pretrained(tmp_path)
    assert torch.equal(weights(load_moe_lora(llama(), tmp_path)), weights(model))


def test_a_peft_model_is_told_that_it_will_not_save_them():
    with pytest.warns(altopt.AltoptWarning, match="saves no experts"):
        altopt.add_moe_lora(llama("scaled"), r".*q_proj\.base_layer")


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
