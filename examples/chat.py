"""Fine-tune every weight of a chat model in TRL's SFTTrainer, and ask it a question. It needs `trl` and the `hf` extra.

    python examples/chat.py examples/chats.jsonl --question "When does the library open?"

Each line of the file is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}.
"""

import argparse
import logging
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import altopt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("chats", help="a JSONL file")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--question", default="When does the library open?")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--lr", type=float, default=3e-4, help="the rate that you would give AdamW")
options = parser.parse_args()
logging.basicConfig()
logging.getLogger("altopt").setLevel(logging.INFO)  # One line says what was built, and whether the head is fused.

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

with tempfile.TemporaryDirectory() as folder:
    chats = Dataset.from_json(options.chats, cache_dir=folder)
    # As a prompt and a completion, only each chat's last answer is labelled.
    chats = chats.map(
        lambda chat: {"prompt": chat["messages"][:-1], "completion": chat["messages"][-1:]}, remove_columns="messages"
    )
    args = SFTConfig(
        folder,
        max_steps=options.steps,
        learning_rate=options.lr,
        per_device_train_batch_size=2,
        logging_steps=4,
        save_strategy="no",
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    altopt.hf.attach(SFTTrainer(model, args, train_dataset=chats, processing_class=tokenizer)).train()

# The model is an ordinary one again, which save_pretrained would save with all that it has learned.
question = [{"role": "user", "content": options.question}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").to(model.device)
answer = model.eval().generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt["input_ids"].shape[1] :]
print(tokenizer.decode(answer, skip_special_tokens=True))
