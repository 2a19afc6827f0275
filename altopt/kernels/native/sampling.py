"""Sampling on the compiled modules."""

from torch import Tensor

from altopt.kernels.jobs.sampling import DRAW_RECORD, GATHER_RECORD, NORMS_RECORD, DrawJob, Rows
from altopt.kernels.jobs.tensors import address
from altopt.kernels.native.libraries import Library


def row_norms(library: Library, rows: Rows, norms: Tensor) -> None:
    library.run("row_norms", NORMS_RECORD, [NORMS_RECORD.pack(*rows.fields(), norms.data_ptr())], norms.device)


def draw(library: Library, job: DrawJob) -> None:
    library.run("draw", DRAW_RECORD, [job.record()], job.scores.device)


def gather_rows(library: Library, rows: Rows, scale: Tensor | None, out: Tensor) -> None:
    record = GATHER_RECORD.pack(*rows.fields(), address(scale), out.data_ptr())
    library.run("gather_rows", GATHER_RECORD, [record], out.device)
