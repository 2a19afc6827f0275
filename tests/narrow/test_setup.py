"""Which weights become narrow, and what is refused."""

import logging

import pytest
import torch
import transformers
from torch import nn

import altopt
from altopt.narrow.model import narrow_weights_of
from altopt.recipes import parsed
from tests.low_rank.models import language_model, tokens
from tests.narrow.models import OPTIONS, saved, train


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"weight_bits": bits}, "weight_bits must be 4 or 8") for bits in (2, 16, "4", True, 4.5)),
        ({"weight_bits": 4, "method": "adamw_8bit"}, "projected update, which 'adamw_8bit' does not make"),
        ({"weight_bits": 4, "method": "galore_adamw", "residual": True}, "which residual=True does not make"),
        ({"master_folder": "masters"}, "needs weight_bits"),
        ({"weight_bits": 4, "master_folder": ""}, "master_folder must be a path"),
        ({"weight_bits": 4, "momentum": -1}, "momentum"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, message):
    with pytest.raises(ValueError, match=message):
        altopt.prepare(model := language_model(), 1e-3, **options)
    assert not narrow_weights_of(model)


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_a_weight_that_is_not_finite_is_named(value):
    model = language_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = value
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.up_proj.weight has values that are not finite"):
        altopt.quantize(model)
    assert not narrow_weights_of(model)


def test_a_model_that_bitsandbytes_has_quantized_gets_the_line_to_write(tmp_path):
    pytest.importorskip("bitsandbytes")
    language_model().save_pretrained(tmp_path)
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    for call in (altopt.quantize, lambda model: altopt.prepare(model, 1e-3, weight_bits=4)):
        with pytest.raises(
            ValueError, match=r"quantization_config, and write altopt.prepare\(model, lr, weight_bits=4"
        ):
            call(model)


def test_prepare_completes_what_quantize_began(tmp_path, caplog):
    model = language_model()
    start = saved(model)
    with caplog.at_level(logging.INFO, "altopt"):
        options = {"weight_bits": 8, "master_folder": tmp_path, "embeddings": "fp32", "target_modules": "mlp"}
        optimizer = altopt.prepare(altopt.quantize(model), 1e-3, **OPTIONS, **options)
    assert [(each.store.bits, "mlp" in each.store.name) for each in narrow_weights_of(model)] == [(8, True)] * 6
    assert f"6 tensors are narrow, as 0 MB of codes of 8 bits, with their floats in a file in {tmp_path}" in caplog.text
    assert torch.equal(saved(model), start)
    train(altopt.quantize(model), optimizer, 1)  # Lightning calls this again for each stage.


def test_a_tie_that_was_broken_in_a_part_of_the_model_is_refused():
    altopt.quantize((first := language_model(tied=True)).model)
    altopt.restore((second := altopt.quantize(language_model(tied=True))).model)
    assert torch.equal(saved(second), saved(language_model(tied=True)))
    for model in (first, second):
        with pytest.raises(ValueError, match=r"lm_head\.weight was tied to a weight that altopt"):
            altopt.prepare(model, 1e-3, **OPTIONS)


def test_a_hook_on_a_weight_goes_on_working():
    model = language_model()
    start = model.lm_head.weight.detach().clone()
    model.lm_head.weight.register_hook(lambda grad: grad * (torch.arange(len(grad)) < 30)[:, None])
    train(model, altopt.prepare(model, 1e-2, weight_bits=4, weight_decay=0.0, **OPTIONS), 2)
    assert (model.lm_head.weight != start).any(1).tolist() == [True] * 30 + [False] * 31


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda model: torch.optim.AdamW(model.parameters()), TypeError, "is narrow, and AdamW cannot train it"),
        (lambda model: altopt.AdamW8bit(model.parameters()), ValueError, "only a group with a rank can train it"),
        (lambda model: altopt.prepare(model, 1e-3, method="muon"), ValueError, "which 'muon' does not make"),
    ],
)
def test_only_a_projected_rule_trains_narrow_weights(build, error, message):
    start = saved(model := altopt.quantize(language_model()))
    with pytest.raises(error, match=message):
        train(model, build(model), 1)
    assert torch.equal(saved(model), start)


def test_an_optimizer_of_replaced_weights_is_refused():
    early = torch.optim.AdamW((model := language_model()).parameters())
    ours = altopt.prepare(model, 1e-3, weight_bits=4, **OPTIONS)
    altopt.restore(model)
    for optimizer in (early, ours):
        with pytest.raises(RuntimeError, match=r"\.weight was replaced by altopt.quantize, prepare or restore"):
            train(model, optimizer, 1)


def test_adapters_train_on_frozen_narrow_weights():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(altopt.quantize(language_model(), 8), peft.LoraConfig(target_modules="all-linear"))
    train(model, altopt.prepare(model, 1e-2, method="scaled_adamw"), 2)
    logits = model(tokens(0)).logits
    torch.testing.assert_close(altopt.restore(model.merge_and_unload())(tokens(0)).logits, logits, atol=1e-2, rtol=0)


def test_a_model_without_such_layers_and_a_negative_id_are_refused():
    with pytest.raises(ValueError, match="none of the chosen weights"):
        altopt.quantize(nn.Conv2d(3, 3, 3))
    with pytest.raises(IndexError):
        altopt.quantize(nn.Embedding(9, 4))(torch.tensor([-1]))


def test_a_folder_is_taken_as_it_is_typed():
    assert parsed("weight_bits=4, master_folder=007") == {"weight_bits": 4, "master_folder": "007"}
