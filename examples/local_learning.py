"""Train a small Llama block by block, with Synthetic Gradients and then with Forward-Forward.

It needs the `hf` extra, and downloads nothing: the text is Python's own documentation.
"""

from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import altopt

STEPS, ROWS, LENGTH = 200, 8, 32
text = torch.tensor(list(" ".join(topics.values()).encode("ascii", errors="replace")))


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, max_position_embeddings=LENGTH, **sizes))


def draw(rows):
    return text[torch.randint(len(text) - LENGTH, (rows, 1)) + torch.arange(LENGTH)]


def train(method, figure):
    print(type(method).__name__)
    for step in range(1, STEPS + 1):
        ids = draw(ROWS)
        method.step({"input_ids": ids}, ids)
        if step == 1 or step % 50 == 0:
            print(f"  step {step:3}: loss {method.metrics['task_loss']:.3f}, {figure} {method.metrics[figure]:.3g}")


train(altopt.SyntheticGradients(new_model()), "cosine")

model = new_model()
torch.nn.init.normal_(
    model.model.embed_tokens.weight
)  # They stay fixed, and small ones force a low rate on the blocks.
method = altopt.ForwardForward(model)
train(method, "separation")

real = draw(200)
above = method.goodness({"input_ids": real}) > method.goodness({"input_ids": real[:, torch.randperm(LENGTH)]})
print(f"  {above.float().mean():.0%} of real rows score above their shuffle")
