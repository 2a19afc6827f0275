"""Fine-tune a PEFT LoRA model with ScaledAdamW: a tiny Llama learns to count down.

python examples/scaled_lora.py
"""

import peft
import torch
import transformers

import altopt

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
base = transformers.LlamaForCausalLM(config)  # Or transformers.AutoModelForCausalLM.from_pretrained(...).
model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", modules_to_save=["lm_head"]))

optimizer = altopt.ScaledAdamW(altopt.lora_param_groups(model), lr=2e-3)

for step in range(1, 41):
    ids = (torch.randint(32, (8, 1)) - torch.arange(16)) % 32
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 or step % 10 == 0:
        print(f"step {step:2}: loss {loss.item():.3f} ({optimizer.backend} backend)")
