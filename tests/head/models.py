"""Comparing a model that has the fused head with the same model without it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import altopt
from altopt.head.logits import Logits
from tests.low_rank.models import VOCABULARY, tokens
from tests.training import relative_error


def batch(step=0):
    """The first five positions of each row have no label."""
    ids = tokens(step)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(16) < 5, -100)}


def own_loss(model):
    return model(**batch()).loss


def gradients(model, loss=own_loss):
    """The loss, then the gradients."""
    (value := loss(model)).backward()
    grads = [param.grad for param in model.parameters() if param.grad is not None]
    model.zero_grad()
    return [value.detach(), *grads]


def assert_alike(found, expected, tolerance=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype is theirs.dtype
        assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm() + 1e-9, relative_error(
            [ours], [theirs]
        )


def assert_like_its_own(model, loss=own_loss, tolerance=1e-5):
    """Returns what the fused head has formed."""
    expected = gradients(model, loss)
    with altopt.fuse_head(model), Formed() as formed:
        assert_alike(gradients(model, loss), expected, tolerance)
    return formed


class Formed(TorchDispatchMode):
    """It notes the shape of every matrix product that has a side of the vocabulary's size, and every whole read."""

    def __init__(self, vocabulary=VOCABULARY):
        super().__init__()
        self.vocabulary, self.products, self.has_logits = vocabulary, [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.has_logits |= any(isinstance(each, Logits) and each.lazy.is_formed for each in tree_leaves(args))
        self.has_logits |= func is torch.ops.aten._log_softmax.default and result.shape[-1] == self.vocabulary
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            left, right = args[-2:]
            self.products += [(*left.shape, right.shape[1])] * (self.vocabulary in (*left.shape, right.shape[1]))
        return result

    def passes(self, width=24):
        """How many tokens went through a product with the whole head, counting each product."""
        return sum(a * b * c // (self.vocabulary * width) for a, b, c in self.products if width in (a, b, c))
