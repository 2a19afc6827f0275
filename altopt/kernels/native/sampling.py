"""Sampling on the compiled modules. The product itself is torch's, as in the exact backward pass."""

import torch
from torch import Tensor

from altopt.kernels.jobs.sampling import DRAW_RECORD, GATHER_RECORD, NORMS_RECORD, DrawJob, Rows
from altopt.kernels.jobs.tensors import address
from altopt.kernels.native.libraries import Library


def row_norms(library: Library, rows: Rows, norms: Tensor) -> None:
    library.run("row_norms", NORMS_RECORD, [NORMS_RECORD.pack(*rows.fields(), norms.data_ptr())], norms.device)


def draw(library: Library, job: DrawJob) -> None:
    library.run("draw", DRAW_RECORD, [job.record()], job.scores.device)


def gather_rows(library: Library, rows: Rows, scale: Tensor, out: Tensor) -> None:
    library.run("gather_rows", GATHER_RECORD, [_gather_record(rows, scale, out)], out.device)


def gathered_product(library: Library, left: Rows, right: Rows, scale: Tensor, drawn: Tensor) -> Tensor:
    scaled, plain = (side.matrix.new_empty(side.height, side.width) for side in (left, right))
    records = [_gather_record(left, scale, scaled), _gather_record(right, None, plain)]
    library.run("gather_rows", GATHER_RECORD, records, scale.device)
    return torch.mm(scaled.T, plain, out=plain.new_empty(left.width, right.width))  # `out` keeps autocast away.


def _gather_record(rows: Rows, scale: Tensor | None, out: Tensor) -> bytes:
    return GATHER_RECORD.pack(*rows.fields(), address(scale), out.data_ptr())
