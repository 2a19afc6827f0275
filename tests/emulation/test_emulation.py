"""The emulation runs right kernels rightly and exposes wrong ones, under the sanitizers."""

import math
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
THREADS = range(96)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    program = tmp_path_factory.mktemp("emulation") / "specimens"
    flags = ["-std=c++17", "-fsanitize=address,alignment", "-fno-sanitize-recover=all"]
    includes = [f"-I{HERE}", f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run(["g++", *flags, *includes, "-x", "c++", HERE / "specimens.cu", "-o", program], check=True)
    return lambda name: subprocess.run(
        [program, name], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )


def numbers(done):
    assert done.returncode == 0, done.stderr
    return [float(line) for line in done.stdout.split()]


EXPECTED = {
    "barrier": [95 - thread for thread in THREADS] * 2,
    "reduce": [sum(THREADS) + 95 + block for block in range(2) for _ in THREADS],
    "shuffle": [thread + 3 if thread % 8 < 5 else thread for thread in THREADS] * 2,
    "vote": ([4032] * 32 + [4008] * 32 + [4000] * 32) * 2,
    "jobs": [0, 1, 3, 6] * 300,
}


@pytest.mark.parametrize("name", EXPECTED)
def test_right_kernel_gives_right_values(run, name):
    assert numbers(run(name)) == EXPECTED[name]


def test_missing_barrier_reads_unwritten_memory_in_both_orders(run):
    unwritten = [math.isnan(value) for value in numbers(run("missing_barrier"))]
    assert all(unwritten[thread] != unwritten[96 + thread] for thread in THREADS)


@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("divergent_barrier", "divergent barrier"),
        ("divergent_shuffle", "divergent warp operation"),
        ("shuffle_from_exited", "lane that takes no part"),
        ("stray_write", "heap-buffer-overflow"),
        ("misaligned", "misaligned address"),
    ],
)
def test_wrong_kernel_is_reported(run, name, report):
    done = run(name)
    assert done.returncode != 0
    assert report in done.stderr
