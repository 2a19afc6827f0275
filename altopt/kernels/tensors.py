"""What a kernel may be given the address of."""

from collections.abc import Sequence

import torch
from torch import Tensor

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, *, contiguous: bool = True
) -> None:
    """Refuse a tensor that is not laid out as a kernel reads it. No `dtype` means fp32, bf16 or fp16."""
    if (tensor.dtype is not dtype) if dtype else (tensor.dtype not in DTYPE_CODES):
        raise TypeError(f"{name} is {tensor.dtype}, not {dtype or 'float32, bfloat16 or float16'}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(shape)}")
    if contiguous and not tensor.is_contiguous():
        raise ValueError(f"{name} is not contiguous")


def check_addressable(name: str, tensor: Tensor) -> None:
    """Refuse a tensor whose values are not what lies at its address."""
    if tensor.layout is not torch.strided or tensor.is_neg():
        raise TypeError(f"{name} is not a plain dense tensor")
    if type(tensor) not in PLAIN_TYPES and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, not a plain dense tensor")
    if not tensor.data_ptr() and tensor.numel():
        raise ValueError(f"{name} has no memory")


def has_overlap(tensor: Tensor) -> bool:
    """Whether two elements may share memory, as in an expanded tensor; writing to those is a race."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
