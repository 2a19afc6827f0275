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
    """Sequences of eight tokens; the label says whether the even ones outnumber the odd."""
    while True:
        ids = torch.randint(50, (64, 8))
        yield ids, ((ids % 2).sum(1) < 4).long()


def loss_fn(batch):
    ids, labels = batch
    return nn.functional.cross_entropy(model(ids).mean(1), labels)


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 32), Block(32), Block(32), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

# The defaults suit runs of many thousands of steps; this short one probes more often and takes longer strides.
args = altopt.vcas.VcasSampleArguments(cal_var_freq=25, s_update_step=0.03, w_ratio_mul=0.8)
scheme = altopt.vcas.apply(model, args)

for step, batch in zip(range(200), batches(), strict=False):
    loss = loss_fn(batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % args.cal_var_freq == 0:
        logs = scheme.adapt(loss_fn, batches())
        kept = f"{logs['act_ratio_first']:.0%} of the samples, {logs['w_ratio[0]']:.0%} of their rows"
        print(f"step {step:3}  loss {loss.item():.3f}  the first block keeps {kept}")
scheme.remove()
