import types

import pytest
import torch
from torch import nn

from tests.local.models import (
    METHODS,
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
FIXED = {"transformer.wpe.weight"}  # Under Forward-Forward.
CASES = [
    *((kind, {}) for kind in ("gpt2", "llama", "mistral", "qwen2", "qwen3", "phi3", "olmo2", "smollm3")),
    *((kind, {}) for kind in ("gemma", "gemma3_text", "cohere", "gpt_neox", "opt", "bloom", "phi")),
    ("gemma2", {"final_logit_softcapping": 0.5, "sliding_window": 4}),
    ("granite", {"logits_scaling": 3.0, "embedding_multiplier": 5.0}),
    ("mixtral", {"num_local_experts": 3}),
    ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
    ("gpt2", {"attention": "eager", "scale_attn_by_inverse_layer_idx": True}),
    ("llama", {"attention": "eager", "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 4}),
    ("phi3", {"sliding_window": 4}),
    ("qwen2", SLIDING | {"max_window_layers": 1}),
    ("qwen3", SLIDING | {"max_window_layers": 2}),
    ("smollm3", SLIDING | {"no_rope_layer_interval": 2}),
]


def logits_by_pieces(model, batch):
    return make("head", model).predict(batch)


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_the_pieces_give_a_hugging_face_models_own_logits(kind, options):
    model = hugging_face(kind, **options)
    for batch in (counting(), padded()):
        torch.testing.assert_close(logits_by_pieces(model, batch), logits_of(model.eval(), batch))
    for name in ("head", "forward-forward"):
        before = weights(model.train())
        METHODS[name][0](model).step(padded())
        assert {
            key for key in set(before) - changed(model, before) if "bias" not in key and "embed" not in key
        } <= FIXED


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


@both_methods
def test_a_loss_that_would_be_dropped_is_refused(kind):
    method = make(kind, model := hugging_face("granitemoe", logits_scaling=2.0))
    model.config.output_router_logits, before = True, weights(model)
    for refused in (lambda: make(kind, model), lambda: method.step(counting())):
        with pytest.raises(ValueError, match=r"would drop the routers' balancing loss.*output_router_logits to False"):
            refused()
    assert not changed(model, before)
    model.config.router_aux_loss_coef = 0.0
    torch.testing.assert_close(logits_by_pieces(model, counting()), logits_of(model, counting()))
    model.config.z_loss_coefficient = 0.1
    with pytest.raises(ValueError, match="would drop the z-loss"):
        make(kind, model)


def test_a_subclass_whose_forward_takes_less():
    model = hugging_face("llama")

    class Narrow(type(model)):
        def forward(self, input_ids):
            return super().forward(input_ids)

    model.__class__ = Narrow
    torch.testing.assert_close(logits_by_pieces(model, counting()), logits_of(model, counting()))


def test_blocks_that_share_keys_and_values_are_refused():
    options = {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 3, "hidden_size_per_layer_input": 0}
    with pytest.raises(ValueError, match="shared keys and values"):
        make("head", hugging_face("gemma4_text", **options))


def without(name):
    model = nano()
    delattr(model, name)
    return model


def with_part(name, part):
    model = nano()
    setattr(model, name, part)
    return model


def with_a_scale_between_blocks():
    model = hugging_face("llama")

    def forward(input_ids, **_):
        hidden = model.model.embed_tokens(input_ids)
        rotation = model.model.rotary_emb(hidden, torch.arange(input_ids.shape[1])[None])
        for block in model.model.layers:
            hidden = 2 * block(hidden, position_embeddings=rotation)
        return types.SimpleNamespace(logits=model.lm_head(model.model.norm(hidden)))

    model.forward = forward
    return model


def with_a_scale_in_its_forward():
    model = nano()

    class Scaled(type(model)):
        def forward(self, input_ids, targets=None):
            return 2 * super().forward(input_ids)[:, -1:], None

    model.__class__ = Scaled
    return model


def xlnet(**options):
    from transformers import XLNetConfig, XLNetLMHeadModel

    sizes = {"vocab_size": 23, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24}
    return XLNetLMHeadModel(XLNetConfig(initializer_range=0.2, **sizes, **options))


def prompt_tuned():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(hugging_face("llama"), config)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2), "Linear cannot be cut into blocks"),
        (lambda: without("ln_f"), "has no module ln_f;"),
        (lambda: hugging_face("llama").model, "LlamaModel is not a causal language model"),
        (with_a_scale_between_blocks, "do not give its own logits"),
        (lambda: nano(blocks=0), "has no blocks"),
        (lambda: with_part("gate", nn.Linear(2, 2)), "gate.weight is in none of"),
        (lambda: with_part("lm_head", nn.Identity()), "lm_head must have a weight matrix"),
        (lambda: with_part("ln_f", nn.LayerNorm(16, device="meta")), "ln_f.weight is sharded or on another device"),
        (lambda: nano().requires_grad_(False), "no parameter that requires a gradient"),
        (lambda: with_part("ln_f", nn.LayerNorm(16).double()), "ln_f.weight is torch.float64"),
        (lambda: with_part("wte", nn.Embedding(23, 16, sparse=True)), "wte has sparse gradients"),
        (lambda: hugging_face("bert"), "is not causal"),
        (xlnet, "XLNetLMHeadModel is not causal"),
        (lambda: xlnet(attn_type="uni"), "cannot be cut into blocks: its own forward pass fails on a padded batch"),
        (with_a_scale_in_its_forward, "do not give its own logits"),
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
