"""The parts of `torch.cuda` that a CPU build lacks, on top of `torch.accelerator` and native/library.cpp."""

import contextlib
import os
import types

import torch
import torch.nn.parallel.comm

_native, _accelerator = torch.ops.fake_gpu, torch.accelerator
_VISIBLE = len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2])
_PROPERTIES = types.SimpleNamespace(name="fake GPU", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)


def install():
    _native.set_device_count(_VISIBLE)
    _replace_in_torch_cuda(_devices() | _streams() | _memory())
    _replace_in_torch_cuda({"default_generators": tuple(map(_default_generator, range(_VISIBLE)))})
    _give_storages_a_device()
    vars(torch.nn.parallel.comm).update(_data_parallel_transfers())
    _aten.impl("bmm.dtype_out", lambda a, b, dtype, *, out: torch.bmm(a.to(dtype), b.to(dtype), out=out), "CUDA")
    _aten.impl("histc", _histogram, "CUDA")


_aten = torch.library.Library("aten", "IMPL")


def _replace_in_torch_cuda(names):
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        vars(module).update({name: value for name, value in names.items() if hasattr(module, name)})


def _histogram(values, bins=100, min=0, max=0):
    """Only a GPU takes integers, which is what transformers' experts give it."""
    counts = torch.empty(bins, dtype=torch.float64, device=values.device)
    return torch.histc(values.double(), bins, min, max, out=counts).to(values.dtype)


def _nothing(*_, **__):
    pass


def _index(device=None):
    return torch.cuda._utils._get_device_index(device, optional=True)


def _devices():
    def exchange(index):
        if index < 0:
            return -1
        previous = _accelerator.current_device_index()
        _accelerator.set_device_index(index)
        return previous

    torch._C._cuda_getDevice = _accelerator.current_device_index
    torch._C._cuda_setDevice = _accelerator.set_device_index
    torch.backends.cuda.is_built = lambda: True
    return {
        "_initialized": True,
        "_exchange_device": exchange,
        "_maybe_exchange_device": exchange,
        "is_available": lambda: True,
        "device_count": lambda: _VISIBLE,
        "get_device_properties": lambda device=None: _PROPERTIES,
        "is_bf16_supported": lambda including_emulation=True: True,
    }


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **identity or {"device": torch.device("cuda", _index(device))})


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return torch.Event("cuda")


def _streams():
    def current_stream(device=None):
        stream = _accelerator.current_stream(_index(device))
        return Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)

    def set_sync_debug_mode(mode):
        _native.set_sync_mode(mode if isinstance(mode, int) else ("default", "warn", "error").index(mode))

    return {
        "Stream": Stream,
        "Event": Event,
        "current_stream": current_stream,
        "set_stream": _accelerator.set_stream,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "synchronize": lambda device=None: _accelerator.synchronize(),
        "set_sync_debug_mode": set_sync_debug_mode,
        "is_current_stream_capturing": lambda: False,
    }


def _memory():
    def allocated(device=None):
        return _native.bytes(_index(device))

    def peak(device=None):
        return _native.peak_bytes(_index(device))

    return {
        "memory_allocated": allocated,
        "memory_reserved": allocated,
        "max_memory_allocated": peak,
        "max_memory_reserved": peak,
        "reset_peak_memory_stats": lambda device=None: _native.reset_peak(_index(device)),
        "mem_get_info": lambda device=None: (_PROPERTIES.total_memory - allocated(device), _PROPERTIES.total_memory),
        "empty_cache": _nothing,
    }


def _default_generator(index):
    generator = torch.Generator(f"cuda:{index}")
    _native.set_default_generator(generator)
    return generator


def _give_storages_a_device():
    """`torch.load` makes storages on a device and FSDP2 resizes them. A CPU build has neither compiled in."""
    storage_type, resize_on_host = torch.UntypedStorage, torch.UntypedStorage.resize_

    def new(cls, *arguments, **options):
        if torch.device(options.get("device") or "cpu").type == "cuda":
            return torch.empty(*arguments or (0,), dtype=torch.uint8, **options).untyped_storage()
        return torch._C.StorageBase.__new__(cls, *arguments, **options)

    def resize(storage, size):
        (_native.resize_storage if storage.is_cuda else resize_on_host)(storage, size)
        return storage

    storage_type.__new__, storage_type.resize_ = staticmethod(new), resize


def _data_parallel_transfers():
    def scatter(tensor, devices, _sizes=None, dim=0, _streams=None):
        chunks = tensor.chunk(len(devices), dim)
        return tuple(chunk.to(device, copy=True) for chunk, device in zip(chunks, devices, strict=False))

    def gather(tensors, dim=0, destination=None):
        return torch.cat([tensor.to(destination) for tensor in tensors], dim)

    def broadcast(tensors, devices, _buffer_size=None):
        return [[tensor.detach().to(device) for tensor in tensors] for device in devices]

    def add(replicas, destination=None, _buffer_size=None):
        return tuple(sum(tensor.to(destination) for tensor in tensors) for tensors in zip(*replicas, strict=True))

    return {"scatter": scatter, "gather": gather, "broadcast_coalesced": broadcast, "reduce_add_coalesced": add}
