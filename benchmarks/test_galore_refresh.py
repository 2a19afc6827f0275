"""A step that recomputes the basis: its time beside galore-torch's, and its share of the full SVD's energy."""

import itertools

import pytest
import torch

import altopt
from altopt.cli.text import built_in_text, byte_tokens
from altopt.cli.tiny_model import TinyModel
from benchmarks import galore_workloads as work


def with_spectrum(height, width, decay):
    """Random singular vectors, and singular values that fall as the power `decay` of their number."""
    left, right = (torch.linalg.qr(torch.randn(side, width)).Q for side in (height, width))
    return (left * torch.arange(1, width + 1) ** -decay) @ right.T


def compare(side_by_side, grad, rank):
    """How many times faster our refresh is, and its share of the energy. `grad` is tall."""
    ours = torch.nn.Parameter(torch.zeros_like(grad))
    ours.grad = grad
    [theirs] = work.copies([ours])
    optimizer = altopt.GaLoreAdamW8bit(work.projected([ours], rank, update_proj_gap=1))
    peer, peer_step = work.galore_torch_optimizer([theirs], rank, update_proj_gap=1)
    unrelated = itertools.cycle([grad, grad.flip(1)])  # So that the previous basis is no help.

    def step():
        ours.grad = next(unrelated)
        optimizer.step()

    side_by_side.time({"altopt": step, "galore-torch": peer_step}, seconds=2.0, least_rounds=1)
    if ours.grad is not grad:
        step()
    found, exact = optimizer.state[ours]["right_basis"], peer.state[theirs]["projector"].ortho_matrix.T
    energy, most = ((grad @ basis).double().square().sum().item() for basis in (found, exact))
    return side_by_side.ratio("galore-torch", "altopt"), energy / most


def record(side_by_side, speedup, share):
    side_by_side.figure("times faster than galore-torch", speedup)
    side_by_side.figure("share of the SVD's energy", share)


def test_bar_refresh(side_by_side, toy):
    shape, rank = ((300, 200), 16) if toy else ((5461, 2048), 128)
    speedup, share = compare(side_by_side, with_spectrum(*shape, decay=0.5), rank)
    side_by_side.bar("times faster than galore-torch", speedup, at_least=12)
    side_by_side.bar("share of the SVD's energy", share, at_least=0.99)


@pytest.mark.parametrize("rank", [16, 128, 512], ids="rank-{}".format)
def test_refresh_of_a_real_gradient(side_by_side, toy, rank):
    """That of an MLP's first matrix, after a few steps of training on text."""
    width, rank = (64, rank // 16) if toy else (768, rank)
    tokens = byte_tokens(built_in_text())
    model = TinyModel(int(tokens.max()) + 1, width=width, blocks=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    for batch in tokens[: 3 * 40 * 33].view(3, 40, 33):
        optimizer.step()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:]).backward()
    record(side_by_side, *compare(side_by_side, model.h[0].mlp.c_fc.weight.grad, rank))


def test_refresh_of_noise(side_by_side, toy):
    """The worst case for iteration: a flat spectrum."""
    shape, rank = ((300, 200), 16) if toy else ((3072, 1024), 128)
    record(side_by_side, *compare(side_by_side, torch.randn(shape), rank))
