"""The fused head: a language model's loss and gradients, without its logits or its head's whole gradient."""

from altopt.head.handle import FusedHead, fuse_head

__all__ = ["FusedHead", "fuse_head"]
