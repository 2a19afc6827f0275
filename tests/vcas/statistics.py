"""Sampled gradients against the exact one."""

import torch


def gradient(model, loss):
    """Of every trainable parameter, by name, under the same dropout masks each time."""
    model.zero_grad()
    torch.manual_seed(1)
    loss().backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def draws(model, loss, count):
    """`count` backward passes of one forward pass, stacked."""
    torch.manual_seed(1)
    value, grads = loss(), []
    for _ in range(count):
        model.zero_grad()
        value.backward(retain_graph=True)
        grads.append({name: each.grad.flatten() for name, each in model.named_parameters() if each.grad is not None})
    assert all(type(grad) is torch.Tensor for grad in grads[0].values())
    return {name: torch.stack([each[name] for each in grads]).double() for name in grads[0]}


def assert_unbiased(sampled, exact, rounding=1e-5):
    """The mean of n draws is off by one draw's spread over √n, give or take; a bias would stay as n grows."""
    assert sampled.keys() == exact.keys()
    size = torch.cat([grad.flatten() for grad in exact.values()]).norm()
    spreads = {name: grads.var(0).sum().sqrt() for name, grads in sampled.items()}
    assert max(spreads.values()) > 0.01 * size, "nothing was sampled"
    for name, grads in sampled.items():
        truth = exact[name].flatten()
        for n in (len(grads) // 4, len(grads)):
            error, allowed = (grads[:n].mean(0) - truth).norm(), 3 * spreads[name] / n**0.5
            assert error <= allowed + rounding * truth.norm() + 1e-6 * size, f"{name} is biased"
    # A wrong scale points along the gradient, where one coordinate's noise is all that could hide it.
    along = sum(sampled[name] @ exact[name].flatten().double() for name in exact) / size**2
    assert abs(along.mean() - 1) <= 4 * along.std() / len(along) ** 0.5 + rounding, "the whole is biased"
