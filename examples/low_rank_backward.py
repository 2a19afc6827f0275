"""Fine-tune every weight of a pretrained language model without forming its whole gradients.

python examples/low_rank_backward.py [MODEL]    (needs the `hf` extra)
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

optimizer = altopt.prepare(model, lr=1e-4)

torch.manual_seed(0)
for step in range(1, 21):  # An ordinary loop, with two batches to a step.
    for ids in windows[torch.randint(len(windows), (2, 2))].to(device):
        loss = model(input_ids=ids, labels=ids).loss
        (loss / 2).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 or step % 5 == 0:
        print(f"step {step}: loss {loss.item():.3f} on {optimizer.backend}")
