"""Triton's interpreter on the devices' tensors. By itself it would copy them to the host and back, and so wait."""

import sys

import torch


def install():
    executor = sys.modules["triton.runtime.interpreter"].GridExecutor
    executor._init_args_hst = _launch_arguments
    executor._restore_args_dev = lambda *_: None


def _launch_arguments(_executor, arguments, options):
    torch.ops.fake_gpu.count_launch()
    return list(map(_seen_from_host, arguments)), {name: _seen_from_host(value) for name, value in options.items()}


def _seen_from_host(argument):
    if not torch.is_tensor(argument):
        return argument
    current = torch.device("cuda", torch.cuda.current_device())
    if argument.device != current:
        raise ValueError(f"a Triton kernel on {current} was given a tensor on {argument.device}")
    return torch.ops.fake_gpu.seen_from_host(argument.detach())
