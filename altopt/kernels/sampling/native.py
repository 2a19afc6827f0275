"""The `cpp` and `cuda` backends."""

from array import array

from torch import Tensor

from altopt.kernels.native.libraries import Library
from altopt.kernels.records import Record
from altopt.kernels.sampling.spec import DrawJob, Rows, ThinJob
from altopt.kernels.tensors import DTYPE_CODES

_ROWS = "pointer rows.data rows.chosen; int rows.dtype rows.stride rows.height rows.width"
NORMS_RECORD = Record("NormsRecord", f"{_ROWS}; pointer norms")
GATHER_RECORD = Record("GatherRecord", f"{_ROWS}; pointer scale out")
DRAW_RECORD = Record(
    "DrawRecord",
    "pointer scores factors survivors chosen scale drawn probabilities; int size slots target offset; double budget",
)
THIN_RECORD = Record(
    "ThinRecord",
    f"{_ROWS.replace('rows.', 'grad.')}; {_ROWS.replace('rows.', 'inputs.')}; "
    "pointer live left right scores counts; int target offset most_to_pack; double budget",
)


def thin_rows(library: Library, job: ThinJob) -> tuple[int, int]:
    """Only the CPU's library has this kernel."""
    counts, inputs = array("q", (0, 0)), (0,) * 6 if job.inputs is None else _fields(job.inputs)
    numbers = job.target, job.offset, job.most_to_pack, _budget(job)
    values = *_fields(Rows(job.grad)), *inputs, *map(_pointer, job[2:6]), counts.buffer_info()[0], *numbers
    library.run_by_value("thin_rows", THIN_RECORD, values, job.grad.device)
    return counts[0], counts[1]


def row_norms(library: Library, rows: Rows, norms: Tensor) -> None:
    library.run_by_value("row_norms", NORMS_RECORD, (*_fields(rows), norms.data_ptr()), norms.device)


def draw(library: Library, job: DrawJob) -> None:
    pointers = map(_pointer, (job.scores, job.factors, job.survivors, *job.out))
    numbers = job.scores.numel(), job.out.chosen.numel(), job.target, job.offset, _budget(job)
    library.run_by_value("draw", DRAW_RECORD, (*pointers, *numbers), job.scores.device)


def gather_rows(library: Library, rows: Rows, scale: Tensor | None, out: Tensor) -> None:
    library.run_by_value("gather_rows", GATHER_RECORD, (*_fields(rows), _pointer(scale), out.data_ptr()), out.device)


def _fields(rows: Rows) -> tuple[int, ...]:
    matrix, chosen = rows
    height, width = matrix.shape
    index, height = (0, height) if chosen is None else (chosen.data_ptr(), chosen.shape[0])
    return matrix.data_ptr(), index, DTYPE_CODES[matrix.dtype], matrix.stride(0), height, width


def _budget(job: DrawJob | ThinJob) -> float:
    return -1.0 if job.budget is None else job.budget


def _pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
