"""The weights that the GaLore benchmarks step, and the contenders: each is a function that takes one step."""

from unittest import mock

import pytest
import torch

import altopt
from benchmarks.machine import require_products

BLOCK = [(576, 576)] * 2 + [(192, 576)] * 2 + [(1536, 576)] * 2 + [(576, 1536)]
NEVER = 10**9


def blocks(count, toy):
    return [(height // 6, width // 6) for height, width in BLOCK] if toy else BLOCK * count


def weights(shapes, dtype=torch.float32):
    """With gradients whose rows and columns differ in size, as real ones do."""
    params = [torch.nn.Parameter(torch.empty(shape).uniform_(-0.03, 0.03).to(dtype)) for shape in shapes]
    for param in params:
        down, across = (1 / (1 + torch.randperm(side) / 8) for side in param.shape)
        param.grad = (torch.empty(param.shape).uniform_(-0.01, 0.01) * down.unsqueeze(1) * across).to(dtype)
    return params


def copies(params):
    twins = [torch.nn.Parameter(param.detach().clone()) for param in params]
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad.clone()
    return twins


def projected(params, rank, **keys):
    return [{"params": params, "rank": rank, "update_proj_gap": NEVER, "scale": 0.25, "proj_type": "std"} | keys]


def steady(optimizer):
    """Its step, once the first has made the state and the bases."""
    optimizer.step()
    return optimizer.step


def altopt_galore(params, rank, **keys):
    return steady(altopt.GaLoreAdamW8bit(projected(params, rank, **keys)))


def fused_adamw(params):
    return steady(torch.optim.AdamW(copies(params), fused=True))


def bitsandbytes_adamw(params):
    return steady(pytest.importorskip("bitsandbytes").optim.AdamW8bit(copies(params)))


def galore_torch_optimizer(params, rank, **keys):
    """galore-torch's 8-bit optimizer and its step, with the repairs it needs on a CPU and today's bitsandbytes."""
    optimizer = pytest.importorskip("galore_torch").GaLoreAdamW8bit(projected(params, rank, **keys))
    optimizer.args.max_unorm, optimizer.args.skip_zeros = 0.0, False
    grads = [param.grad for param in params]

    def step():
        synchronize, torch.cuda.synchronize = torch.cuda.synchronize, lambda: None
        try:
            optimizer.step()
        finally:
            torch.cuda.synchronize = synchronize
        for param, grad in zip(params, grads, strict=True):  # It leaves the projected gradient there.
            param.grad = grad

    return optimizer, step


def galore_torch(params, rank):
    """Its steady step. Any bases will do for that, so they are not found by its slow SVD."""

    def any_basis(_, grad, rank, type):
        side = grad.shape[0 if type == "left" else 1]
        basis = torch.linalg.qr(torch.randn(side, rank)).Q.to(grad.dtype)
        return basis if type == "left" else basis.T

    _, step = galore_torch_optimizer(copies(params), rank)
    with mock.patch("galore_torch.galore_projector.GaLoreProjector.get_orthogonal_matrix", any_basis):
        step()
    return step


def two_products(params, rank):
    """GaLore's two matrix products and nothing else, on each library, in the layout that it likes best."""
    require_products(params[0].dtype)
    grads = [(param.grad if param.shape[0] >= param.shape[1] else param.grad.T).contiguous() for param in params]
    bases = [torch.randn(grad.shape[1], min(rank, grad.shape[1])).to(grad.dtype) for grad in grads]
    outputs = {grad.shape: (grad @ basis, torch.empty_like(grad)) for grad, basis in zip(grads, bases, strict=True)}

    def blas():
        for grad, basis in zip(grads, bases, strict=True):
            low_rank, update = outputs[grad.shape]
            torch.mm(torch.mm(grad, basis, out=low_rank), basis.T, out=update)

    if not torch.backends.mkldnn.is_available():
        return {"two products, torch.mm": blas}
    linear, pack = torch.ops.mkldnn._linear_pointwise, torch.ops.mkldnn._reorder_linear_weight
    packed = [
        (pack(basis.T.contiguous(), len(grad)), pack(basis, len(grad)))
        for grad, basis in zip(grads, bases, strict=True)
    ]

    def onednn():
        for grad, (down, back) in zip(grads, packed, strict=True):
            linear(linear(grad, down, None, "none", [], ""), back, None, "none", [], "")

    return {"two products, torch.mm": blas, "two products, oneDNN": onednn}


def product_flops(params, rank):
    return sum(4 * param.numel() * min(rank, *param.shape) for param in params)
