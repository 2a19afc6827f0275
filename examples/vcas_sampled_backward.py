"""Train a small network of your own blocks with a sampled backward pass, and watch the ratios adapt."""

import torch
from torch import nn

import altopt.vcas


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.mlp(x)


def batches():
    """Sequences of up to 32 tokens, padded with zeros; the label says whether the odd ones outnumber the even."""
    while True:
        lengths = torch.randint(4, 33, (32, 1))
        ids = torch.randint(1, 51, (32, 32)) * (torch.arange(32) < lengths)
        yield ids, (2 * (ids % 2).sum(1) > lengths[:, 0]).long()


def loss_fn(batch):
    ids, labels = batch
    is_token = (ids > 0)[..., None]
    return nn.functional.cross_entropy((model(ids) * is_token).sum(1) / is_token.sum(1), labels)


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(51, 256), Block(256), Block(256), nn.Linear(256, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
scheme = altopt.vcas.apply(model)

for step, batch in zip(range(1, 151), batches(), strict=False):
    loss = loss_fn(batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 25 == 0:
        logs = scheme.logs()
        kept = f"{logs['act_ratio_first']:.0%} of the samples, {logs['w_ratio[0]']:.0%} of their unpadded rows"
        print(f"step {step:3}  loss {loss.item():.3f}  the first block keeps {kept}")
scheme.remove()
