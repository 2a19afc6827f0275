"""Factorisations on any device. Where torch has none for it, as on Apple's, NumPy does them on the host."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

_log = logging.getLogger(__name__)


def factorise(name: str, matrix: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """The results of `torch.linalg`'s function of this name, which is "eigh", "eigvalsh", "qr" or "svd"."""
    try:
        return _as_tuple(getattr(torch.linalg, name)(matrix, **options))
    except NotImplementedError:
        _log.info("torch has no %s on %s, so it runs on the host", name, matrix.device)
        factors = _as_tuple(getattr(np.linalg, name)(on_host(matrix), **options))
        return tuple(from_host(factor, matrix) for factor in factors)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple) else (results,)


def largest_in(matrices: Tensor) -> Tensor:
    """The size of each one's largest entry."""
    if not matrices.numel():
        return matrices.new_zeros(len(matrices))
    return torch.maximum(matrices.amax((1, 2)), -matrices.amin((1, 2)))


def on_host(tensor: Tensor) -> np.ndarray:
    """A copy of the tensor as a NumPy array, in fp64."""
    return tensor.float().numpy(force=True).astype(np.float64)


def from_host(array: np.ndarray, like: Tensor) -> Tensor:
    with np.errstate(over="ignore"):  # What overflows fp32 becomes infinite, as in torch.
        return torch.from_numpy(array.astype(np.float32)).to(like)
