"""The `cpp` and `cuda` backends."""

from altopt.kernels.native.libraries import Library
from altopt.kernels.records import Record
from altopt.kernels.softmax.spec import SoftmaxJob
from altopt.kernels.tensors import DTYPE_CODES

SOFTMAX_RECORD = Record(
    "SoftmaxRecord", "pointer products targets summary; int dtype height width is_summarised; double outer inner gain"
)


def softmax_gradient(library: Library, job: SoftmaxJob) -> None:
    pointers = job.products.data_ptr(), job.targets.data_ptr(), job.summary.data_ptr()
    values = *pointers, DTYPE_CODES[job.products.dtype], *job.products.shape, job.is_summarised, *job.curve, job.gain
    library.run_by_value("softmax_gradient", SOFTMAX_RECORD, values, job.products.device)
