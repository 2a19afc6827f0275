"""A compact gradient gives, through any operation, what the dense one does."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from altopt import _compat
from altopt.vcas import graph
from altopt.vcas.compact import Compact, dense
from altopt.vcas.selection import Selection

N = 4  # Every axis is this long, so that a rule that takes the wrong one for the samples still runs, and is caught.
OTHER = torch.rand(N, N, N, generator=torch.Generator().manual_seed(0)) + 1
STAYS_COMPACT = {
    "broadcast": lambda x: x * OTHER[0] / OTHER[:1] - x * OTHER[:, :1] * 2,
    "activations": lambda x: functional.gelu(x) + functional.silu(x) + x.tanh() + x.sigmoid() + x.relu(),
    "rms-norm": lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    "layer-norm": lambda x: functional.layer_norm(x, (N,)) + functional.layer_norm(x, (N, N)),
    "softmax": lambda x: x.masked_fill(OTHER[0] > 1.7, -9).softmax(-1),
    "rotate": lambda x: torch.cat([-x[..., 2:], x[..., :2]], -1),
    "split": lambda x: torch.stack(x.unbind(1)[::-1], 2) + torch.cat(x.split(2, -1)[::-1], -1),
    "heads": lambda x: x.reshape(N * N, 2, 2).transpose(1, 2).reshape(N, -1, N).permute(0, 2, 1),
    "repeat": lambda x: x[:, :, None].expand(N, N, 3, N).sum(2) + x[:, 1].unsqueeze(-1),
    "products": lambda x: x @ x @ OTHER[0],
    "cast": lambda x: x.double().float().clone(),
}
MIXES_SAMPLES = {
    "mean": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0) + x.softmax(-3),
    "transpose": lambda x: x.transpose(0, 2) + x.permute(1, 0, 2),
    "cat": lambda x: torch.cat([x[1:], x[:1]]) + torch.stack(x.unbind(0)[::-1]),
    "select": lambda x: x[1].expand(N, N, N) + x.sum((0, 1)) + x.sum(),
    "unsqueeze": lambda x: (x[None] * OTHER[:, None]).sum(1),
    "reshape": lambda x: x.view(2, -1).cumsum(1).view(N, N, N),
    "norm": lambda x: functional.layer_norm(x, (N, N, N)),
    "gram": lambda x: (x.flatten(1) @ x.flatten(1).T) @ x,
    "written-in-place": lambda x: (x * 2).index_fill_(0, torch.tensor([1]), 0).roll(1, 0),
}


def both_ways(function, x):
    """The input's gradient from a compact gradient, with the count of scatters that took, and from the dense one."""
    start = _compat.next_sequence_number()
    output = function(x.view_as(x))
    selection, scatters = Selection(torch.tensor([3, 1], device=x.device), N), []
    grad = Compact(torch.randn(2, *output.shape[1:]).to(output), selection)
    (expected,) = torch.autograd.grad(output, x, dense(grad), retain_graph=True)
    selection.scatter = lambda kept: scatters.append(1) or Selection.scatter(selection, kept)
    (found,) = torch.autograd.grad(output, x, grad if graph.fence(output.grad_fn, start) else dense(grad))
    assert type(found) is torch.Tensor
    return found, len(scatters), expected


@pytest.mark.parametrize("case", STAYS_COMPACT)
def test_per_sample_operations_stay_compact(case):
    found, scatters, expected = both_ways(STAYS_COMPACT[case], torch.randn(N, N, N, requires_grad=True))
    torch.testing.assert_close(found, expected)
    assert scatters == 1


@pytest.mark.parametrize("case", MIXES_SAMPLES)
def test_operations_across_samples_are_right(case):
    found, _, expected = both_ways(MIXES_SAMPLES[case], torch.randn(N, N, N, requires_grad=True))
    torch.testing.assert_close(found, expected)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kernel", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize(("mask", "dropout"), [(None, 0), (None, 0.3), ((N, 1, 1, 21), 0), ((21, 21), 0)])
def test_attention(kernel, mask, dropout):
    on_gpu = torch.cuda.is_available()
    x = torch.randn(N, 21, 2, 64).to(*(("cuda", torch.float16) if on_gpu else ("cpu",))).requires_grad_()
    bias = mask and torch.randn(mask).to(x)

    def attend(x):
        q, k, v = (each.transpose(1, 2) for each in (x, x.tanh(), x * 0.5))
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return functional.scaled_dot_product_attention(q, k, v, bias, dropout).transpose(1, 2)

    try:
        attend(x)
    except RuntimeError:
        pytest.skip("torch has no such kernel for these arguments here")
    found, _, expected = both_ways(attend, x)
    assert (found - expected).norm() <= (3e-3 if on_gpu else 1e-5) * expected.norm()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_rules_fit_the_signatures_of_the_gpu_kernels(kernel, dropout):
    forward = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    x = torch.empty(N, 21, 2, 64, device="meta", dtype=torch.float16, requires_grad=True)
    bias = () if kernel == "flash" else (x.new_empty(N, 1, 21, 32)[..., :21].expand(N, 2, 21, 21), True)
    found, scatters, _ = both_ways(lambda x: forward(*[x.transpose(1, 2)] * 3, *bias, dropout)[0], x)
    assert found.shape == x.shape
    assert scatters == (2 if dropout else 1)


def test_writing_to_a_compact_gradient_is_refused():
    with pytest.raises(RuntimeError, match="in place"):
        Compact(torch.ones(1, 2), Selection(torch.tensor([1]), N)).mul_(2)
