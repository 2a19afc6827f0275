"""Train a small Llama block by block, with Synthetic Gradients and then with Forward-Forward.

Needs `pip install altopt[hf]`, and downloads nothing: the text is Python's own documentation.
"""

from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import altopt

STEPS, ROWS, LENGTH = 100, 8, 32
text = torch.tensor(list(" ".join(topics.values()).encode("ascii", errors="replace")))


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, max_position_embeddings=LENGTH, **sizes))


def train(method, figure):
    print(type(method).__name__)
    for step in range(1, STEPS + 1):
        ids = text[torch.randint(len(text) - LENGTH, (ROWS, 1)) + torch.arange(LENGTH)]
        method.step({"input_ids": ids}, ids)
        if step == 1 or step % 25 == 0:
            print(f"  step {step:3}: loss {method.metrics['task_loss']:.3f}, {figure} {method.metrics[figure]:.3g}")


train(altopt.SyntheticGradients(new_model(), {"synthesizer": "head", "main_learning_rate": 3e-3}), "cosine")

config = {"threshold": "auto", "centered": True, "learning_rate": 1e-4, "head_learning_rate": 1e-2}
train(altopt.ForwardForward(new_model(), config), "separation")
