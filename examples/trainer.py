"""Train every weight in the Hugging Face Trainer, with no whole gradients. It needs the `hf` extra, and no download."""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import altopt

torch.manual_seed(0)
rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 64, 64)
dataset = [{"input_ids": row, "labels": row} for row in rows]
config = LlamaConfig(vocab_size=256, hidden_size=128, intermediate_size=352, num_hidden_layers=2, num_attention_heads=4)

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        max_steps=40,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=2e-3,
        weight_decay=0.01,
        logging_steps=10,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = altopt.hf.attach(Trainer(LlamaForCausalLM(config), args, train_dataset=dataset))
    print(trainer.create_optimizer().memory_report())
    trainer.train()
