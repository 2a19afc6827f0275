"""The `cpp` and `cuda` backends."""

from altopt.kernels.moments.spec import CONVERT_RECORD
from altopt.kernels.operation import native

decode_moments = native("decode_moments", CONVERT_RECORD)
encode_moments = native("encode_moments", CONVERT_RECORD)
