"""An operation: one piece of arithmetic, with an implementation in each backend that offers it."""

import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

import altopt.kernels
from altopt.kernels.backends import Backend
from altopt.kernels.native.libraries import Library
from altopt.kernels.operands import address, tensors_in
from altopt.kernels.plan import Plan, run_now
from altopt.kernels.records import Record
from altopt.kernels.slabs import slab_size


@dataclass(frozen=True)
class Operation:
    """The function `name` in the backends' modules of the folder `family`. It takes many jobs at once.

    The oracle is given `(jobs)`. The other backends are given `(plan, jobs)`, and add their launches to the plan.
    An operation with flags gets those as a last argument.
    """

    family: str
    name: str
    record: Record | None = None
    """With this, `cpp` and `cuda` run it as one launch with a record for each job, unless `native.py` has it."""
    flags_per_job: int = 0
    oracle_takes_slabs: bool = True
    oracle_bytes: int = 96
    """The most that the oracle's temporaries take, for each element that it works on at once."""

    def add_to(self, plan: Plan, jobs: Sequence[Any], names: Sequence[str] = ()) -> Tensor | None:
        """Check the jobs and add them. Returns their flags, if any; `names` say whose gradient each is about."""
        if not jobs:
            return None
        for job in jobs:
            job.check()
        flags = plan.flags(names) if self.flags_per_job else None
        arguments = (jobs,) if flags is None else (jobs, flags)
        backend, function = plan.backend.implementation(self.family, self.name)
        if backend.name == "reference":
            tensors = tensors_in(jobs)
            at_once = min(max(map(Tensor.numel, tensors)), slab_size(tensors) if self.oracle_takes_slabs else 1 << 62)
            plan.call(function, *arguments, temporary_bytes=self.oracle_bytes * at_once)
            plan.inseparable.append(slice(None))  # A job that lies wholly in scratch does not show whose it is.
        else:
            with plan.scope():
                function(plan, *arguments)
        return flags

    def launch(self, library: Library, plan: Plan, jobs: Sequence[Any], flags: Tensor | None = None) -> None:
        """The native implementation of an operation that has a `record`."""
        assert self.record is not None
        rows = [job.row() if flags is None else job.row(address(flags) + 4 * at) for at, job in enumerate(jobs)]
        launch_native(library, plan, self.name, self.record, rows)

    def __call__(self, backend: Backend, jobs: Sequence[Any]) -> Tensor:
        """Run jobs of real tensors at once, outside a step. Returns the flags."""
        return run_now(backend, self.add_to, jobs, [""] * (self.flags_per_job * len(jobs)))


def launch_native(library: Library, plan: Plan, kernel: str, record: Record, rows: Sequence[Sequence[Any]]) -> None:
    """Add a launch of an `ALTOPT_OPERATION`."""
    if rows:
        plan.launch(partial(library.start, kernel), record, rows)


def all_operations() -> list[Operation]:
    folders = [module.name for module in pkgutil.iter_modules(altopt.kernels.__path__) if module.ispkg]
    specs = (f"altopt.kernels.{folder}.spec" for folder in folders if folder not in ("native", "triton"))
    found = (value for spec in specs for value in vars(importlib.import_module(spec)).values())
    return list(dict.fromkeys(value for value in found if isinstance(value, Operation)))
