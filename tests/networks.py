"""A small network and its optimizers, for tests that need a real backward pass."""

import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import altopt


class Block(nn.Module):
    """Its sizes split unevenly over two and three ranks, and `narrow` leaves the third rank nothing."""

    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.narrow = nn.Linear(width, 2, bias=False)
        self.experts = nn.Parameter(0.1 * torch.randn(4, 9, width))

    def forward(self, x):
        mixed = torch.einsum("btw,ehw->bteh", x, self.experts).sin().mean((2, 3)).unsqueeze(-1)
        return x + self.down(self.up(x).tanh()) * self.narrow(x).sigmoid().prod(-1, keepdim=True) + mixed


class Network(nn.Module):
    def __init__(self, width=23, hidden=59, depth=2, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.embedding = nn.Embedding(31, width)
            self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(depth))
            self.head = nn.Linear(width, 31, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids[:, :-1])
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids[:, 1:].flatten())


def batch(step, part=0, parts=1):
    """Twelve rows in all, so that 1 to 4 ranks or micro-batches share them evenly."""
    return torch.randint(31, (12, 9), generator=torch.Generator().manual_seed(step)).chunk(parts)[part]


def make_optimizer(model, kind, gap=4, rank=6):
    """`kind` is "adamw_8bit", or "galore" or "galore_8bit" with an optional "/residual" or "/<proj_type>"."""
    name, _, option = kind.partition("/")
    if name == "adamw_8bit":
        return altopt.AdamW8bit(model.named_parameters(), lr=1e-2, min_8bit_size=40)
    keys = {"residual": True} if option == "residual" else {"proj_type": option or "std"}
    groups = altopt.galore_param_groups(model, rank, gap, **keys)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clamped")
        if name == "galore":
            return altopt.GaLoreAdamW(groups, lr=1e-2, weight_decay=0.01)
        return altopt.AdamW8bit(groups, lr=1e-2, min_8bit_size=40)


def weights(model):
    whole = [param.full_tensor() if hasattr(param, "full_tensor") else param for param in model.parameters()]
    return [param.detach().clone() for param in whole]


def movement(after, before=None):
    return [new - old for new, old in zip(after, before or weights(Network()), strict=True)]
