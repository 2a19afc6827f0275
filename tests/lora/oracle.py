"""The scaled step in fp64, straight from the formulas, and helpers to drive an optimizer beside it."""

import torch


def error(result, expected):
    result, expected = result.detach().double().cpu(), expected.detach().double().cpu()
    return float((result - expected).norm() / expected.norm())


def make_pair(rank, inputs=37, outputs=29, *, experts=(), dtype=torch.float32, device="cpu", b_scale=0.1):
    a, b = 0.1 * torch.randn(*experts, rank, inputs), b_scale * torch.randn(*experts, outputs, rank)
    return [torch.nn.Parameter(factor.to(device, dtype)) for factor in (a, b)]


def give_gradients(params, seed=None):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    for param in params:
        if param.requires_grad:
            param.grad = torch.randn(param.shape, generator=generator).to(param)


def copies(params):
    return [torch.nn.Parameter(param.detach().clone(), param.requires_grad) for param in params]


def same(first, second):
    return all(torch.equal(one, other) for one, other in zip(first, second, strict=True))


class Oracle:
    """One pair of matrices. With no `betas` it is SGD, and with no `damping` it does not precondition."""

    def __init__(self, a, b, lr, damping=1e-6, betas=None, eps=1e-6, correct_bias=False, decay=0.0, simultaneous=False):
        self.factors = [factor.detach().double().cpu().clone() for factor in (a, b)]
        self.moments = [[torch.zeros_like(factor), torch.zeros_like(factor)] for factor in self.factors]
        self.lr, self.damping, self.betas, self.eps, self.decay = lr, damping, betas, eps, decay
        self.correct_bias, self.simultaneous, self.steps = correct_bias, simultaneous or betas is None, 0

    def step(self, a_grad, b_grad):
        """A frozen factor's gradient is None."""
        self.steps += 1
        old_a, b = self.factors
        if a_grad is not None:
            self._move(0, self._solved(b.T, a_grad.double().cpu()))
        if b_grad is not None:
            self._move(1, self._solved(old_a if self.simultaneous else self.factors[0], b_grad.double().cpu().T).T)

    def _solved(self, partner, grad):
        if self.damping is None:
            return grad
        return torch.linalg.solve(partner @ partner.T + self.damping * torch.eye(len(partner)).double(), grad)

    def _move(self, side, direction):
        if self.betas:
            (beta1, beta2), (m, v) = self.betas, self.moments[side]
            m.mul_(beta1).add_((1 - beta1) * direction)
            v.mul_(beta2).add_((1 - beta2) * direction**2)
            correction = (1 - beta2**self.steps) ** 0.5 / (1 - beta1**self.steps) if self.correct_bias else 1
            direction = correction * m / (v.sqrt() + self.eps)
        self.factors[side] = (self.factors[side] - self.lr * direction) * (1 - self.lr * self.decay)
