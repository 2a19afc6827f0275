"""Real processes over gloo on loopback. They are kept between calls, since starting one takes seconds."""

import atexit
import datetime
import functools
import importlib
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
import warnings

import torch
import torch.distributed as dist

import altopt

_MOST_RANKS = 4
_TIMEOUT_S = 240


def run_ranks(world, function, *args, **kwargs):
    """Call a module-level `function` on `world` ranks of a new process group; returns each one's result."""
    workers = [_worker(rank) for rank in range(world)]
    assert world <= _MOST_RANKS
    with tempfile.TemporaryDirectory() as folder:
        for rank, (_, pipe) in enumerate(workers):
            call = (rank, world, f"{folder}/store", function.__module__, function.__name__, args, kwargs)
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
def _worker(_rank):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    _started.append(process)
    return process, ours


@atexit.register
def _stop_workers():
    while _started:
        _started.pop().kill()
    _worker.cache_clear()


def _serve(pipe):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    torch.set_num_threads(1)
    while True:
        try:
            call = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            reply = pickle.dumps((None, _call(*call)))
        except BaseException:  # noqa: BLE001  The parent raises it; pytest's failures are no Exception.
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


def _call(rank, world, store, module, name, args, kwargs):
    environment = dict(os.environ)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world)}
    timeout = datetime.timedelta(seconds=_TIMEOUT_S)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world, timeout=timeout)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", altopt.AltoptWarning)
        result = getattr(importlib.import_module(module), name)(*args, **kwargs)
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
