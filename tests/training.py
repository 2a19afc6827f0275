"""Small pieces that the optimizers' tests share."""

import copy
import io

import torch
from torch import nn


def parameters(*shapes, dtype=torch.float32, device="cpu", size=0.02):
    generator = torch.Generator().manual_seed(1)
    return [nn.Parameter((size * torch.randn(shape, generator=generator)).to(device, dtype)) for shape in shapes]


def gradient(shape, step, position=0):
    """Seeded, with rows and columns of unlike sizes, so that singular values lie apart."""
    generator = torch.Generator().manual_seed(1000 * step + position)
    grad = torch.randn(shape, generator=generator)
    for dim in range(len(shape))[-2:]:
        grad = (grad.transpose(dim, -1) / torch.arange(1, shape[dim] + 1).sqrt()).transpose(dim, -1)
    return grad.contiguous()


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(optimizer, step, size=1.0):
    for position, param in enumerate(params_of(optimizer)):
        param.grad = (size * gradient(param.shape, step, position)).to(param)


def train(optimizer, steps, size=1.0):
    """Run `steps` (a count or a range) and return how far each parameter moved."""
    before = [param.detach().float().clone() for param in params_of(optimizer)]
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(optimizer, step, size)
        optimizer.step()
    return [(param.detach().float() - old).cpu() for param, old in zip(params_of(optimizer), before, strict=True)]


def relative_error(actual, expected):
    actual, expected = (torch.cat([part.double().flatten() for part in each]) for each in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def snapshot(optimizer):
    return copy.deepcopy({"weights": [param.detach() for param in params_of(optimizer)], **optimizer.state_dict()})


def assert_identical(actual, expected, where="state"):
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype, where
        assert torch.equal(actual.cpu(), expected.cpu()), where
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_identical(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, item in enumerate(expected):
            assert_identical(actual[index], item, f"{where}[{index}]")
    else:
        assert actual == expected, where


def assert_finite(optimizer):
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    assert all(tensor.isfinite().all() for tensor in [*params_of(optimizer), *tensors])
