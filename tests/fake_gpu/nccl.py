"""NCCL, played by gloo. Its groups take only the devices' tensors, and `log` has the order of their collectives.

Each collective ends before the next begins. So ranks that order theirs differently wait for each other until the
group's timeout, even where the collectives are in different groups, as they can with NCCL.
"""

import collections
import functools
import warnings

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

log = []
"""The operator and the group's name of each collective between several ranks."""

_NAME = "fake_nccl"
_COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_", "barrier"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)
_c10d = torch.library.Library("c10d", "IMPL")
_recent_arguments = collections.deque(maxlen=16)
"""If one of gloo's threads dropped the last reference to a tensor, it would need the GIL, and could deadlock."""


def install():
    dist.Backend.register_backend(_NAME, dist.ProcessGroupGloo, devices=["cuda"])
    dist.Backend.default_device_backend_map["cuda"] = _NAME
    distributed_c10d._new_process_group_helper = functools.partial(
        _new_group, distributed_c10d._new_process_group_helper
    )
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # A CPU build has no timer for DDP on CUDA.
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is replaced.
        for name in _COLLECTIVES:
            _c10d.impl(name, functools.partial(_run, name), "CUDA", allow_override=True)


def _new_group(create, size, rank, ranks, backend, *arguments, **options):
    if _NAME not in backend:
        backend = dist.Backend(backend.replace("nccl", _NAME))
    return create(size, rank, ranks, backend, *arguments, **options | {"device_id": None})


def _run(name, *arguments):
    position = next(at for at, argument in enumerate(arguments) if isinstance(argument, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(arguments[position])
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        if not (tensor.is_cuda and torch.ops.aten.is_non_overlapping_and_dense(tensor)):
            raise ValueError("Tensors must be CUDA and dense")
    if group.size() > 1:
        log.append((name, group.group_name))
    torch.ops.fake_gpu.count_launch()

    with torch._C._AutoDispatchBelowAutograd():
        on_host = list(tree_map_only(torch.Tensor, torch.ops.fake_gpu.seen_from_host, arguments))
        on_host[position] = _host_twin(group).boxed()
        _recent_arguments.append(on_host)
        result = getattr(torch.ops.c10d, name)(*on_host)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    return (arguments[0], work) if isinstance(result, tuple) else work


def _host_twin(group):
    """A group that passes the host's tensors to the gloo that `group` has for the devices'."""
    twin = dist.ProcessGroup(group.rank(), group.size())
    twin._register_backend(torch.device("cpu"), twin.BackendType.GLOO, group._get_backend(torch.device("cuda")))
    return twin
