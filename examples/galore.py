"""Fine-tune every weight of a pretrained language model with 8-bit GaLore, stepping during backward.

python examples/galore.py [MODEL]    (needs the `hf` extra)
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import altopt

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name).to(device).train()
tokens = torch.tensor(AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), verbose=False).input_ids)
windows = tokens.unfold(0, 64, 64)

optimizer = altopt.AdamW8bit(altopt.galore_param_groups(model, rank=64, scale=1, residual=True), lr=2e-4)
print(optimizer.memory_report())

torch.manual_seed(0)
with altopt.step_in_backward(optimizer):
    for step in range(1, 21):
        ids = windows[torch.randint(len(windows), (4,))].to(device)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        if step == 1 or step % 5 == 0:
            print(f"step {step}: loss {loss.item():.3f} on {optimizer.backend}")
