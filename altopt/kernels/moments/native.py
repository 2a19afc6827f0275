"""The `cpp` and `cuda` backends."""

from collections.abc import Sequence

from altopt.kernels.moments.spec import CONVERT_RECORD, ConvertJob
from altopt.kernels.native.libraries import Library
from altopt.kernels.operation import launch_native
from altopt.kernels.plan import Plan

BACKENDS = ("cpp", "cuda")


def decode_moments(library: Library, plan: Plan, jobs: Sequence[ConvertJob]) -> None:
    launch_native(library, plan, "decode_moments", CONVERT_RECORD, [job.row() for job in jobs])


def encode_moments(library: Library, plan: Plan, jobs: Sequence[ConvertJob]) -> None:
    launch_native(library, plan, "encode_moments", CONVERT_RECORD, [job.row() for job in jobs])
