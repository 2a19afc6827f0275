import pytest
import torch
from torch import nn

from altopt.local.pieces import LLAMA_FAMILY, split_model
from tests.local.models import (
    both_methods,
    changed,
    counting,
    hugging_face,
    logits_of,
    make,
    nano,
    padded,
    weights,
)

SLIDING = {"use_sliding_window": True, "sliding_window": 4}
CASES = [
    *((kind, {}) for kind in ("gpt2", *LLAMA_FAMILY)),
    ("gpt2", {"attention": "eager", "scale_attn_by_inverse_layer_idx": True}),
    ("llama", {"attention": "eager", "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 4}),
    ("phi3", {"sliding_window": 4}),
    ("qwen2", SLIDING | {"max_window_layers": 1}),
    ("qwen3", SLIDING | {"max_window_layers": 2}),
    ("smollm3", SLIDING | {"no_rope_layer_interval": 2}),
]


def logits_by_pieces(model, batch):
    pieces, mask = split_model(model), batch.get("attention_mask")
    hidden = pieces.embed(batch["input_ids"])
    for block in pieces.calls(hidden, None if mask is None else mask.bool()):
        hidden = block(hidden)
    return pieces.logits(hidden)


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_the_pieces_give_a_hugging_face_models_own_logits(kind, options):
    model = hugging_face(kind, **options)
    for batch in (counting(), padded()):
        torch.testing.assert_close(logits_by_pieces(model, batch), logits_of(model, batch))


@pytest.mark.parametrize("tied", [False, True])
def test_the_pieces_give_a_nanogpt_like_models_own_logits(tied):
    model = nano(tied=tied)
    for batch in (counting(), padded()):
        assert torch.equal(logits_by_pieces(model, batch), logits_of(model, batch))


def test_nanogpts_own_nesting_and_a_compiled_model_are_understood():
    flat, nested = nano(), nn.Module()
    nested.transformer = nn.ModuleDict({name: part for name, part in flat.named_children() if name != "lm_head"})
    nested.lm_head = flat.lm_head
    for model in (nested, torch.compile(flat, backend="eager")):
        assert torch.equal(logits_by_pieces(model, counting()), logits_of(flat, counting()))


@both_methods
def test_a_peft_model_trains_its_adapters_alone(kind):
    import peft

    model = peft.get_peft_model(hugging_face("llama"), peft.LoraConfig(r=2, target_modules=["v_proj"]))
    method, before = make(kind, model), weights(model)
    method.step(counting())
    assert changed(model, before) == {name for name in before if "lora_" in name}


def without(name):
    model = nano()
    delattr(model, name)
    return model


def with_part(name, part):
    model = nano()
    setattr(model, name, part)
    return model


def prompt_tuned():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(hugging_face("llama"), config)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2), "Linear has no module wte, wpe, drop, h, ln_f, lm_head"),
        (lambda: without("ln_f"), "has no module ln_f;"),
        (lambda: hugging_face("llama").model, "LlamaModel has no module lm_head"),
        (lambda: hugging_face("granite"), "of type 'granite'"),
        (lambda: nano(blocks=0), "has no blocks"),
        (lambda: with_part("gate", nn.Linear(2, 2)), "gate.weight is in none of"),
        (lambda: with_part("lm_head", nn.Identity()), "lm_head must have a weight matrix"),
        (lambda: with_part("ln_f", nn.LayerNorm(16, device="meta")), "ln_f.weight is sharded or on another device"),
        (lambda: nano().requires_grad_(False), "no parameter that requires a gradient"),
        (lambda: with_part("ln_f", nn.LayerNorm(16).double()), "ln_f.weight is torch.float64"),
        (lambda: with_part("wte", nn.Embedding(23, 16, sparse=True)), "wte has sparse gradients"),
        (prompt_tuned, "prompt learning"),
    ],
)
@both_methods
def test_another_layout_is_refused_with_the_cause(kind, build, message):
    with pytest.raises(ValueError, match=message):
        make(kind, build())


@both_methods
def test_a_block_that_returns_a_tuple_is_refused(kind):
    model = nano()
    model.h[0].register_forward_hook(lambda _, __, output: (output,))
    with pytest.raises(ValueError, match="a block must return one tensor"):
        make(kind, model).step(counting())
