"""A run of a Trainer's subclass, stored in format 2, when like groups were merged and in the model's order."""

from pathlib import Path

import torch
from transformers import Trainer

import altopt.hf
from tests.hf.trainers import DATA, arguments, distance, llama, trained

FOLDER = Path(__file__).with_name("checkpoints") / "format-2"


class OwnGroups(Trainer):
    def create_optimizer(self, model=None):
        kind, keywords = self.get_optimizer_cls_and_kwargs(self.args, self.model)
        table, *others, head = self.model.parameters()
        groups = [{"params": [head]}, {"params": others}, {"params": [table], "lr": 1e-3}]
        self.optimizer = self.optimizer or kind(groups, **keywords)
        return self.optimizer


def trainer(folder, **changes):
    model = llama(hidden_size=16, intermediate_size=24, num_hidden_layers=1)
    built = OwnGroups(model, arguments(folder, **changes), train_dataset=DATA)
    return altopt.hf.attach(built, "galore_adamw", rank=4, update_proj_gap=4, low_rank_backward=True)


def test_it_continues_as_what_it_was(tmp_path):
    resumed, (start, end) = trainer(tmp_path), torch.load(FOLDER / "weights.pt")
    assert len(trainer(tmp_path).create_optimizer().param_groups) == 4
    assert distance(trained(resumed, resume_from_checkpoint=str(FOLDER)), end, start) < 1e-3
    assert len(resumed.optimizer.param_groups) == 3
