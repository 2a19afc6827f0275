"""Train a small Llama from scratch with AdamW, and then with Muon in 4 bits.

python examples/muon.py    (needs the `hf` extra)
"""

from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import altopt

device = "cuda" if torch.cuda.is_available() else "cpu"
windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, 64, 64).to(device)
held_out, windows = windows[::100], windows[torch.arange(len(windows)) % 100 > 0]
config = LlamaConfig(vocab_size=256, hidden_size=128, intermediate_size=352, num_hidden_layers=2, num_attention_heads=4)
optimizers = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1, fused=True),
    "Muon": lambda model: altopt.Muon(altopt.muon_param_groups(model), lr=3e-3, state_bits=4),
}

for name, build in optimizers.items():
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).to(device)
    optimizer = build(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, (200 - step) / 180))
    for _ in range(200):
        ids = windows[torch.randint(len(windows), (8,))]
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    state = sum(value.nbytes for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value))
    with torch.no_grad():
        print(f"{name}: held-out loss {model(held_out, labels=held_out).loss:.3f}, state {state / 1e6:.2f} MB")
