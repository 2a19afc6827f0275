"""Whether Triton can launch kernels here. Being installed is not enough: it builds its launcher with a C compiler."""

import subprocess

from altopt.kernels.native.libraries import BackendUnavailableError


def require_driver() -> None:
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    # Triton asserts when it finds no libcuda.
    except (ImportError, RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        raise BackendUnavailableError(f"triton cannot launch kernels: {error}") from error
