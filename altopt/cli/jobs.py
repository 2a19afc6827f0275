"""Running one method as a job of its own, so that its peak memory is its own and its failure stops no other."""

import gc
import multiprocessing
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch
from tqdm import tqdm

from altopt._compat import DYNAMO
from altopt.cli.errors import first_line
from altopt.cli.method import Method
from altopt.cli.task import Task
from altopt.cli.training import Result, train


def run_job(method: Method, task: Task) -> Result:
    return (_on_gpu if task.device.type == "cuda" else _in_new_process)(method, task)


def _on_gpu(method: Method, task: Task) -> Result:
    gc.collect()  # Hooks can keep the last job's model alive in a cycle.
    try:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(task.device)
        result = _train_unless_out_of_memory(method, task)
    except Exception as error:  # noqa: BLE001  As when a job's process fails, the rows of the others must survive.
        traceback.print_exc()
        return Result(method, error=f"it failed: {first_line(error)}")
    return result._replace(peak_bytes=torch.cuda.max_memory_allocated(task.device))


def _in_new_process(method: Method, task: Task) -> Result:
    """A CPU has no allocator to ask, and the system answers a shortage by killing the process."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    # Each job is forked from one process that has made the slow imports. torch's optimizers bring in `_dynamo`.
    hugging_face = ["transformers.models.auto.modeling_auto", "transformers.modeling_utils", "peft"]
    context.set_forkserver_preload([__name__, DYNAMO, *hugging_face * task.pretrained])
    receiver, sender = context.Pipe(duplex=False)
    # Left to multiprocessing, the tensors would go through shared memory, of which a container has little.
    job = pickle.dumps((method, task))
    process = context.Process(target=_measure, args=(job, torch.get_num_threads(), sender), daemon=True)
    process.start()
    sender.close()
    try:
        return pickle.loads(receiver.recv_bytes())
    except EOFError:
        process.join()
        if process.exitcode == -9:
            return Result(method, error="out of memory, it seems: the system killed its process")
        return Result(method, error=f"its process failed with exit status {process.exitcode}")
    finally:
        process.terminate()
        process.join()


def _measure(job: bytes, threads: int, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports Ctrl-C, and ends this process.
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leave behind.
    torch.set_num_threads(threads)
    arguments = pickle.loads(job)
    before = _resident_peak()
    result = _train_unless_out_of_memory(*arguments)
    sender.send_bytes(pickle.dumps(result._replace(peak_bytes=_resident_peak() - before or None)))


def _resident_peak() -> int:
    """The peak in bytes, or 0 on Windows, where Python cannot tell."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _train_unless_out_of_memory(method: Method, task: Task) -> Result:
    try:
        return train(method, task)
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator and the CUDA libraries raise a plain RuntimeError.
        signs = ("DefaultCPUAllocator", "bad_alloc", "out of memory", "ALLOC_FAILED")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in first_line(error) for sign in signs):
            return Result(method, error="out of memory")
        raise
