"""Real processes that talk over loopback. They are kept between calls, since starting one takes seconds."""

import atexit
import datetime
import functools
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
import warnings

import torch
import torch.distributed as dist

import altopt
from tests import fake_gpu

_MOST_RANKS = 4
_TIMEOUT_S = 240
_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "transformers.models.llama.modeling_llama"]


def run_ranks(world, function, *args, **kwargs):
    """Call a module-level `function` on `world` ranks of a new process group; returns each one's result."""
    return _run("gloo", world, function, args, kwargs)


def run_gpu_ranks(function, *args, cpu_too=False, **kwargs):
    """The same on two ranks of NCCL, each with its own GPU as the current device. Mark the test `gpu(needs=2)`.

    With `cpu_too`, gloo takes the CPU's tensors, which NCCL refuses.
    On the fake GPU it also checks that both ranks had their collectives in one order, as NCCL needs.
    """
    backend = "cpu:gloo,cuda:nccl" if cpu_too else "nccl"
    results, orders = zip(*_run(backend, 2, _with_collectives, (function, args, kwargs), {}), strict=True)
    assert orders[0] == orders[1], f"the ranks' collectives differ:\n{orders[0]}\n{orders[1]}"
    return list(results)


def _with_collectives(function, args, kwargs):
    if not fake_gpu.is_active():
        return function(*args, **kwargs), None
    from tests.fake_gpu import nccl

    nccl.log.clear()
    return function(*args, **kwargs), list(nccl.log)


def _run(backend, world, function, args, kwargs):
    assert world <= _MOST_RANKS
    workers = [_worker("nccl" in backend, rank) for rank in range(world)]
    with tempfile.TemporaryDirectory() as folder:
        for rank, (_, pipe) in enumerate(workers):
            call = (backend, rank, world, f"{folder}/store", function, args, kwargs)
            pipe.send_bytes(pickle.dumps(call))
        results = {}
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(workers)}
        try:
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), _TIMEOUT_S)
                assert ready, f"ranks {sorted(waiting.values())} hang"
                for pipe in ready:
                    rank = waiting.pop(pipe)
                    failure, results[rank] = pickle.loads(pipe.recv_bytes())
                    assert not failure, f"rank {rank} failed:\n{failure}"
        except BaseException:
            _stop_workers()
            raise
    return [results[rank] for rank in range(world)]


_started = []


@functools.cache
def _worker(has_gpus, _rank):
    context = multiprocessing.get_context("spawn" if has_gpus else "forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    ours, theirs = context.Pipe()
    (process := context.Process(target=_serve, args=(theirs, has_gpus), daemon=True)).start()
    theirs.close()
    _started.append(process)
    return process, ours


@atexit.register
def _stop_workers():
    while _started:
        _started.pop().kill()
    _worker.cache_clear()


def _serve(pipe, has_gpus):
    # Accelerate would name the device "cpu:0", onto which the Trainer of transformers 5.17 cannot load any optimizer.
    os.environ |= {} if has_gpus else {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_TORCH_DEVICE": "cpu"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    torch.set_num_threads(1)
    while True:
        try:
            call = pipe.recv_bytes()
        except EOFError:
            return
        try:
            reply = pickle.dumps((None, _call(*pickle.loads(call))))
        except BaseException:  # noqa: BLE001  The parent raises it; pytest's failures are no Exception.
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


def _call(backend, rank, world, store, function, args, kwargs):
    environment = dict(os.environ)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world)}
    timeout = datetime.timedelta(seconds=_TIMEOUT_S)
    if "nccl" in backend:
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=world, timeout=timeout)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", altopt.AltoptWarning)
        result = function(*args, **kwargs)
    dist.barrier()
    dist.destroy_process_group()
    _forget_process_groups()
    os.environ.clear()
    os.environ |= environment
    return result


def _forget_process_groups():
    """DTensor caches results by mesh, and equal meshes of two calls would share a dead process group."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()
