"""Running one case on a backend and on the oracle, from the same numbers, with guard bytes around every tensor."""

import os

import torch

from altopt.kernels.backends import Backend

CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = ("contiguous", "transposed", "padded", "strided", "padded-transposed")

# All ones is a NaN in every float type, so a stray read shows too. AddressSanitizer has its own, better guards.
_GUARD_BYTE = 0xFF
_GUARD_ELEMENTS = 0 if "asan" in os.environ.get("LD_PRELOAD", "") else 256


class Arena:
    """Seeded numbers, and guarded places for them on a device."""

    def __init__(self, device, seed=0, misaligned=False):
        self.device = device
        self._generator = torch.Generator().manual_seed(seed)
        self._start = _GUARD_ELEMENTS + misaligned
        self._placed = []

    def normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self._generator)

    def integers(self, largest, *shape):
        """Whole numbers, whose sums and products no backend rounds."""
        return torch.randint(-largest, largest + 1, shape, generator=self._generator).float()

    def place(self, values, layout="contiguous", *, read_only=False):
        strides = _strides(values.shape, layout)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
        elements = self._start + (extent if values.numel() else 0) + _GUARD_ELEMENTS
        memory = torch.full((max(elements, 1) * values.itemsize,), _GUARD_BYTE, dtype=torch.uint8, device=self.device)
        tensor = memory.view(values.dtype).as_strided(values.shape, strides, self._start).copy_(values)
        self._placed.append((memory, memory.clone(), None if read_only else tensor))
        return tensor

    def output(self, *shape, dtype=torch.float32):
        """A tensor that the kernel must overwrite without reading."""
        return self.place(torch.full(shape, torch.nan, dtype=dtype))

    def assert_guards_hold(self):
        for memory, before, writable in self._placed:
            changed = memory != before
            if writable is not None:
                changed = changed.view(-1, writable.itemsize).any(dim=1)
                changed.as_strided(writable.shape, writable.stride(), self._start).fill_(False)
            assert not changed.any(), "a kernel wrote to an input, or outside its output"


def _strides(shape, layout):
    if layout == "contiguous":
        return torch.empty(shape, device="meta").stride()
    *stack, height, width = (max(size, 1) for size in shape)
    down, across = {
        "transposed": (1, height),
        "padded": (width + 3, 1),
        "strided": (2 * width + 1, 2),
        "padded-transposed": (1, height + 5),
    }[layout]
    whole = max(height * down, width * across)
    return (*[whole if layout == "transposed" else whole + 7 for _ in stack], down, across)


def run_on(backend, device, operation, build, **options):
    """The jobs that `build(arena)` makes, after `operation` has run on them, and what it returned."""
    arena = Arena(device, **options)
    jobs = build(arena)
    result = operation(backend, jobs)
    arena.assert_guards_hold()
    return jobs, result


def beside_oracle(variant, operation, build, **options):
    """Each job as the backend left it, paired with the oracle's. Flags, if there are any, must be equal."""
    jobs, flags = run_on(variant.backend, variant.device, operation, build, **options)
    expected, expected_flags = run_on(Backend("reference"), CPU, operation, build, **options)
    if expected_flags is not None:
        assert flags.tolist() == expected_flags.tolist()
    return list(zip(jobs, expected, strict=True))


def representable(values, dtype):
    """`values` in `dtype`, saturated."""
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def assert_within(actual, expected, bound):
    """Entries differ by at most `bound`, or are the same infinity, or both NaN."""
    actual, expected = actual.cpu().double(), expected.double()
    wrong = ~(((actual - expected).abs() <= bound) | (actual == expected) | (actual.isnan() & expected.isnan()))
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} differ: {actual[wrong][:4]}, {expected[wrong][:4]}"


def last_place(values):
    """At least the distance to the next value of the same dtype, and at most twice that."""
    info = torch.finfo(values.dtype)
    return values.double().abs().nan_to_num(0.0, 0.0).clamp(min=info.tiny) * info.eps
