"""Steady steps of GaLore and of 8-bit AdamW, through the public optimizers."""

import pytest
import torch

import altopt
from altopt.kernels.native.libraries import cpu_library
from benchmarks import galore_workloads as work

pytestmark = pytest.mark.filterwarnings("ignore:.*clamp:altopt.AltoptWarning")  # Rank 512 is above some short sides.

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
each_thread_count = pytest.mark.parametrize("threads", [1, 2], indirect=True, ids="{}-threads".format)
each_rank = pytest.mark.parametrize("rank", [16, 128, 512], ids="rank-{}".format)


def time_galore(side_by_side, params, rank, seconds):
    """Returns our time over that of the two products."""
    products = work.two_products(params, rank)
    peers = {"galore-torch": work.galore_torch(params, rank), "fused AdamW": work.fused_adamw(params)}
    times = side_by_side.time({"altopt": work.altopt_galore(params, rank), **products, **peers}, seconds=seconds)
    side_by_side.figure("GFLOP/s", work.product_flops(params, rank) / times["altopt"] / 1e9)
    side_by_side.figure("GB/s of weights and gradients", 3 * sum(p.nbytes for p in params) / times["altopt"] / 1e9)
    side_by_side.figure("galore-torch / two products", side_by_side.ratio("galore-torch", *products))
    return side_by_side.ratio("altopt", *products)


def time_adamw(side_by_side, params, seconds):
    """Returns our time over that of torch's fused AdamW."""
    contenders = {
        "altopt": work.steady(altopt.AdamW8bit(params)),
        "fused AdamW": work.fused_adamw(params),
        "bitsandbytes": work.bitsandbytes_adamw(params),
    }
    times = side_by_side.time(contenders, seconds=seconds)
    side_by_side.figure("GB/s", sum(3 * p.nbytes + 4 * p.numel() for p in params) / times["altopt"] / 1e9)
    side_by_side.figure("bitsandbytes / fused AdamW", side_by_side.ratio("bitsandbytes", "fused AdamW"))
    return side_by_side.ratio("altopt", "fused AdamW")


def time_residual(side_by_side, params, rank, seconds):
    contenders = {
        "with the residual": work.altopt_galore(params, rank, residual=True),
        "without": work.altopt_galore(work.copies(params), rank),
    }
    side_by_side.time(contenders, seconds=seconds)
    return side_by_side.ratio(*contenders)


def test_bar_galore_step(side_by_side, toy):
    ratio = time_galore(side_by_side, work.weights(work.blocks(4, toy)), 128, seconds=2.0)
    side_by_side.bar("time / two products", ratio, at_most=1.3)


def test_bar_adamw_step(side_by_side, toy):
    ratio = time_adamw(side_by_side, work.weights(work.blocks(4, toy)), seconds=1.5)
    side_by_side.bar("time / fused AdamW", ratio, at_most=1.0 if cpu_library().variant == "avx512" else 1.5)


def test_bar_residual_step(side_by_side, toy):
    ratio = time_residual(side_by_side, work.weights(work.blocks(4, toy)), 128, seconds=1.5)
    side_by_side.bar("time / time without", ratio, at_most=1.3)


def test_bar_ten_times_the_weights(side_by_side, toy):
    few = work.weights(work.blocks(4, toy))
    many = [twin for _ in range(10) for twin in work.copies(few)]
    contenders = {"four blocks": work.altopt_galore(few, 128), "forty blocks": work.altopt_galore(many, 128)}
    side_by_side.time(contenders, seconds=4.0)
    side_by_side.bar("time / time of a tenth", side_by_side.ratio("forty blocks", "four blocks"), at_most=11)


@each_thread_count
@each_dtype
@each_rank
def test_galore_step(side_by_side, toy, threads, dtype, rank):
    ratio = time_galore(side_by_side, work.weights(work.blocks(4, toy), dtype), rank, seconds=0.4)
    side_by_side.figure("time / two products", ratio)


@each_dtype
def test_galore_step_of_large_weights(side_by_side, toy, dtype):
    shapes = work.blocks(1, toy) if toy else [(5461, 2048), (2048, 5461)]
    side_by_side.figure("time / two products", time_galore(side_by_side, work.weights(shapes, dtype), 128, seconds=0.5))


@each_thread_count
@each_dtype
def test_adamw_step(side_by_side, toy, threads, dtype):
    time_adamw(side_by_side, work.weights(work.blocks(4, toy), dtype), seconds=0.5)


@each_dtype
@each_rank
def test_residual_step(side_by_side, toy, dtype, rank):
    time_residual(side_by_side, work.weights(work.blocks(4, toy), dtype), rank, seconds=0.5)


def test_overhead_on_small_weights(side_by_side):
    """The kernels take a few microseconds for each of these, so this times the Python above them."""
    params = work.weights([(64, 64)] * 100)
    contenders = {
        "altopt, projected": work.altopt_galore(params, 16),
        "altopt, with the residual": work.altopt_galore(work.copies(params), 16, residual=True),
        "altopt, not projected": work.steady(altopt.AdamW8bit(work.copies(params))),
        "galore-torch": work.galore_torch(params, 16),
        "fused AdamW": work.fused_adamw(params),
    }
    for name, seconds in side_by_side.time(contenders, seconds=0.3).items():
        side_by_side.figure(f"µs a weight: {name}", 1e6 * seconds / len(params))
