"""Compiling native/ against the installed torch. Nothing here imports torch, which has to come after the library."""

import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

_SOURCES = Path(__file__).with_name("native")
_BUILT = Path(__file__).parents[2] / "build" / "fake_gpu"
_TORCH = Path(importlib.util.find_spec("torch").origin).parent


def obstacle():
    """Why the fake GPU cannot be built here, or None if it can."""
    version = runpy.run_path(_TORCH / "version.py")
    if any(version.get(kind) for kind in ("cuda", "hip", "xpu")):
        return "it needs a CPU build of torch"
    if sys.platform != "linux":
        return "it needs Linux"
    if not shutil.which(_compiler()):
        return f"it needs a C++ compiler, and there is no {_compiler()}"
    return None


def library():
    """The path of the compiled library. The first call for these sources and this torch takes about 20 s."""
    inputs = [*sorted(_SOURCES.iterdir()), _TORCH / "version.py"]
    digest = hashlib.sha256(b"".join([bytes(_TORCH.resolve()), *map(Path.read_bytes, inputs)]))
    built = _BUILT / f"{digest.hexdigest()[:16]}.so"
    if not built.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")  # Several processes may be building at once.
        compiling = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", _TORCH / "include"]
        linking = [f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{_TORCH.resolve()}/lib"]
        subprocess.run([_compiler(), *compiling, _SOURCES / "library.cpp", "-o", partial, *linking], check=True)
        partial.replace(built)
    return built


def _compiler():
    return os.environ.get("CXX", "c++")
