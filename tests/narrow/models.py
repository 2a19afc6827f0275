"""Small narrow models, and float ones that must do the same."""

import copy

import torch

import altopt
from altopt.narrow.model import narrow_weights_of
from altopt.narrow.tensor import NarrowWeight
from tests.low_rank.models import language_model, loss_of, tokens

OPTIONS = {"rank": 4, "update_proj_gap": 3}


def prepared(family="llama", tied=False, bits=4, lr=1e-3, dtype=torch.float32, device="cpu", **options):
    model = altopt.quantize(language_model(family, tied).to(dtype), bits, master_folder=options.pop("folder", None))
    return model.to(device), altopt.prepare(model, lr, **OPTIONS | options)


def train(model, optimizer, steps):
    device = next(model.parameters()).device
    for step in range(steps) if isinstance(steps, int) else steps:
        loss_of(model, tokens(step).to(device)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def saved(model):
    return torch.cat([value.flatten().cpu() for value in model.state_dict().values()])


def as_the_layers_see(param):
    return param.store.matrix().decoded(torch.float32) if type(param) is NarrowWeight else param.detach()


def rounded_twin(model):
    """A float model with the weights that the narrow one's passes use."""
    assert narrow_weights_of(model)
    twin = altopt.restore(copy.deepcopy(model))
    with torch.no_grad():
        for param, own in zip(twin.parameters(), model.parameters(), strict=True):
            param.copy_(as_the_layers_see(own))
    return twin
