"""A tiny Llama in the real Trainer."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

import altopt.hf

OPTIONS = {
    "galore_adamw_8bit": {"rank": 8, "update_proj_gap": 4, "min_8bit_size": 128},
    "galore_adamw": {"rank": 8, "update_proj_gap": 4},
    "adamw_8bit": {"min_8bit_size": 128},
    "muon": {"state_bits": 4},
    "scaled_adamw": {"b_lr_ratio": 2},
    "scaled_sgd": {"optimizer_reg": 1e-2},
}
ARGUMENTS = {
    "max_steps": 6,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "weight_decay": 0.1,
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
}
ROWS = (torch.arange(16) + torch.randint(32, (20, 1), generator=torch.Generator().manual_seed(0))) % 32
DATA = [{"input_ids": row, "labels": row} for row in ROWS]


def llama(name="", dtype=torch.float32, **config):
    """With adapters, if the optimizer of that name needs them."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes | config)).to(dtype)
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear")) if name.startswith("scaled") else model


def tokenizer():
    words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")


def arguments(folder, kind=TrainingArguments, **changes):
    return kind(str(folder), **ARGUMENTS | changes)


def trainer_for(name, folder, *, model=None, options=None, in_backward=False, **changes):
    args = arguments(folder, learning_rate=0.2 if name == "scaled_sgd" else 1e-2, **changes)
    return Trainer(
        llama(name) if model is None else model,
        args,
        train_dataset=DATA,
        optimizer_cls_and_kwargs=altopt.hf.optimizer(name, args, **OPTIONS[name] | (options or {})),
        callbacks=[altopt.hf.StepInBackward()] if in_backward else [],
    )


def sft_trainer_for(name, folder, *, options=None, **changes):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    args = arguments(folder, SFTConfig, bf16=False, **changes)
    return SFTTrainer(
        llama(),
        args,
        train_dataset=Dataset.from_dict({"input_ids": ROWS.tolist()}),
        processing_class=tokenizer(),
        peft_config=LoraConfig(r=4, target_modules="all-linear") if name.startswith("scaled") else None,
        optimizer_cls_and_kwargs=altopt.hf.optimizer(name, args, **OPTIONS[name] | (options or {})),
    )


def weights(model):
    return torch.cat([param.detach().flatten().float() for param in model.parameters()])


def trained(trainer, **options):
    trainer.train(**options)
    return weights(trainer.model)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def distance(got, wanted, start):
    return (got - wanted).norm() / (wanted - start).norm()


class Replay:
    """Notes a Trainer's batches, to train on them again in a plain loop."""

    def __init__(self, trainer):
        self._batches, step = [], trainer.training_step

        def noted(model, *inputs):
            self._batches.append(copy.deepcopy(inputs))
            return step(model, *inputs)

        trainer.training_step = noted

    def assert_a_plain_loop_gives(self, result, fresh, low_rank, **options):
        """Of the Trainer `fresh`, it uses only the model, the loss and the settings."""
        model, args, start = fresh.model.train(), fresh.args, weights(fresh.model)
        plain, projected = (group["params"] for group in altopt.galore_param_groups(model))
        decaying = set(map(model.get_parameter, fresh.get_decay_parameter_names(model)))
        groups = [{"params": [param], "weight_decay": args.weight_decay * (param in decaying)} for param in plain]
        optimizer = altopt.GaLoreAdamW(
            [*groups, {"params": projected, **options}], args.learning_rate, eps=1e-8, weight_decay=args.weight_decay
        )
        if low_rank:
            altopt.low_rank_backward(model, optimizer)
        self.again(fresh, optimizer)
        assert distance(result, weights(model), start) < 1e-3

    def again(self, fresh, optimizer):
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / fresh.args.max_steps)
        for inputs, items in self._batches:
            fresh.compute_loss(fresh.model, inputs, num_items_in_batch=items).backward()
            torch.nn.utils.clip_grad_norm_(fresh.model.parameters(), fresh.args.max_grad_norm)
            optimizer.step(), schedule.step(), optimizer.zero_grad()


def loss_of(model):
    return model(ROWS, labels=ROWS).loss
