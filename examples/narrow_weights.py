"""Fine-tune every weight of a language model in QLoRA's memory, and save an ordinary float model.

python examples/narrow_weights.py FOLDER [MODEL]    (needs the `hf` extra)
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import altopt

if len(sys.argv) < 2:
    sys.exit(__doc__)
folder, name = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokens = torch.tensor(AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), verbose=False).input_ids)
windows = tokens.unfold(0, 64, 64)

model = AutoModelForCausalLM.from_pretrained(name).train()
optimizer = altopt.prepare(model, lr=1e-4, weight_bits=4)
model.to(device)  # Only now, so that the float weights stay behind.

torch.manual_seed(0)
for step in range(1, 11):
    ids = windows[torch.randint(len(windows), (2,))].to(device)
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

model.save_pretrained(folder)  # There is nothing to merge, and loading it does not need altopt.
