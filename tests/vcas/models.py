"""Tiny models of each family, each with a loss on one fixed batch."""

import functools

import pytest
import torch
from torch import nn

SAMPLES, TOKENS, WIDTH, VOCABULARY = 6, 5, 16, 23


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Around(Block):
    """Checkpoints around `forward`, as the blocks of transformers 5.17 do."""

    gradient_checkpointing = True

    def __call__(self, *args, **kwargs):
        return self._gradient_checkpointing_func(functools.partial(super().__call__, **kwargs), *args)


class Stack(nn.Module):
    """Calls each block through `call`."""

    def __init__(self, block=Block, depth=2, call=lambda block, x: block(x)):
        super().__init__()
        self.stem, self.head, self.call = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3), call
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


class WithWideHead(Stack):
    def get_output_embeddings(self):
        return self.wide


def features(samples=SAMPLES, tokens=TOKENS):
    """Samples of unlike size, so that their probabilities differ."""
    return torch.randn(samples, tokens, WIDTH) * torch.linspace(0.7, 1.5, samples)[:, None, None]


def own(samples=SAMPLES, tokens=TOKENS, device="cpu", **options):
    model, x = Stack(**options).to(device), features(samples, tokens).to(device)
    return model, lambda: model(x).float().square().mean()


def padded_batch():
    ids = torch.randint(1, VOCABULARY, (SAMPLES, TOKENS))
    return ids, (torch.arange(TOKENS) < torch.tensor([5, 3, 4, 5, 2, 4])[:, None]).long()


def _sizes(**more):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    return sizes | {"initializer_range": 0.2} | more


def bert_model(**config):
    transformers = pytest.importorskip("transformers")
    sizes = _sizes(vocab_size=VOCABULARY, max_position_embeddings=8, **config)
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).train()


def bert(**config):
    model, (ids, mask) = bert_model(**config), padded_batch()
    return model, lambda: model(input_ids=ids, attention_mask=mask, labels=torch.arange(SAMPLES) % 2).loss


def vit():
    transformers = pytest.importorskip("transformers")
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**_sizes(image_size=8, patch_size=4))).train()
    pixels = torch.randn(SAMPLES, 3, 8, 8)
    return model, lambda: model(pixel_values=pixels, labels=torch.arange(SAMPLES) % 2).loss


def language_model(model, **inputs):
    ids, mask = padded_batch()
    labels = ids.masked_fill(mask == 0, -100)

    def loss():
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        output = model(**{name: each.to(model.device) for name, each in batch.items()}, **inputs)
        return output.loss + sum(0.1 * each.square().mean() for each in output.hidden_states or ())

    return model.train(), loss


def gpt2(**config):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, initializer_range=0.2, **sizes, **config)
    return language_model(transformers.GPT2LMHeadModel(config))


def llama(inputs=None, **config):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**_sizes(vocab_size=VOCABULARY, num_key_value_heads=1, **config))
    return language_model(transformers.LlamaForCausalLM(config), **inputs or {})


def mixtral():
    transformers = pytest.importorskip("transformers")
    sizes = _sizes(vocab_size=VOCABULARY, num_key_value_heads=1, num_local_experts=3, router_aux_loss_coef=1.0)
    return language_model(
        transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)), output_router_logits=True
    )


def t5():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    model, (ids, mask) = transformers.T5ForConditionalGeneration(config).train(), padded_batch()
    return model, lambda: model(input_ids=ids, attention_mask=mask, labels=ids).loss


def with_lora(model, loss):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    return model, loss


def checkpointed(model, loss, **options):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(options or None)
    return model, loss


def under_autocast(model, loss, dtype=torch.bfloat16):
    return model, torch.autocast(next(model.parameters()).device.type, dtype)(loss)
