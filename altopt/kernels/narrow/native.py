"""The `cpp` and `cuda` backends."""

from torch import Tensor

from altopt.kernels.narrow.spec import Codes
from altopt.kernels.native.libraries import Library
from altopt.kernels.records import Record
from altopt.kernels.tensors import DTYPE_CODES

CODES_RECORD = Record(
    "CodesRecord", "pointer values packed scales; int dtype scales_dtype bits height width; double gain"
)


def encode(library: Library, values: Tensor, codes: Codes) -> None:
    library.run_by_value("encode_weights", CODES_RECORD, _fields(values, codes, 1.0), values.device)


def decode(library: Library, codes: Codes, gain: float, values: Tensor) -> None:
    library.run_by_value("decode_weights", CODES_RECORD, _fields(values, codes, gain), values.device)


def _fields(values: Tensor, codes: Codes, gain: float) -> tuple[float, ...]:
    pointers = values.data_ptr(), codes.packed.data_ptr(), codes.scales.data_ptr()
    return *pointers, DTYPE_CODES[values.dtype], DTYPE_CODES[codes.scales.dtype], codes.bits, *values.shape, gain
