"""Python imports this as it starts. The fake GPU then loads with torch, so other programs pay nothing for it."""

import ctypes
import importlib
import importlib.machinery
import os
import sys


class AroundImport:
    """A finder that calls `before` and `after` around the import of one module."""

    def __init__(self, name, after, before=lambda: None):
        self._name, self._before, self._after = name, before, after

    def find_spec(self, name, path, _target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (self._before(), execute(module), self._after())
        return spec


def _part(name):
    return importlib.import_module(f"tests.fake_gpu.{name}")


def _load_library():
    """torch looks for its devices once, as it is imported."""
    ctypes.CDLL(str(_part("build").library()))


def _adapt_torch():
    _part("torch_cuda").install()
    _part("nccl").install()


def _adapt_altopt():
    _part("kernels").install()


def _show_gpu(is_shown):
    importlib.import_module("torch").cuda.is_available = lambda: is_shown


if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    sys.meta_path[:0] = [
        AroundImport("torch", _adapt_torch, before=_load_library),
        AroundImport("altopt.kernels.backends", _adapt_altopt),
        AroundImport("triton.runtime.interpreter", lambda: _part("triton_launcher").install()),
        # If it saw a GPU, it would look for its CUDA library.
        AroundImport("bitsandbytes", lambda: _show_gpu(True), before=lambda: _show_gpu(False)),
    ]
