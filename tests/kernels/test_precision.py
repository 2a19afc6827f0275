"""`full_precision` borrows settings of the whole process, and gives them back as they were."""

import itertools
import threading

import pytest
import torch

from altopt import _compat
from altopt.kernels.precision import full_precision

backends = torch.backends
WAYS = {
    "all": lambda: setattr(backends, "fp32_precision", "tf32"),  # As `TrainingArguments(tf32=True)` does.
    "all-bf16": lambda: setattr(backends, "fp32_precision", "bf16"),
    "all-off": lambda: setattr(backends, "fp32_precision", "ieee"),
    "cuda": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "cuda-products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "cpu-products": lambda: setattr(backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "allow": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
}


def reset():
    torch.set_float32_matmul_precision("highest")
    for key in [("generic", "all"), *itertools.product(("cuda", "mkldnn"), ("all", "matmul"))]:
        _compat.set_fp32_precision(*key, "none")


@pytest.fixture(autouse=True)
def _defaults():
    reset()
    yield
    reset()


def readings():
    """What both APIs answer. The older one raises where the two disagree."""
    found = [each.fp32_precision for each in (backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul)]
    for read in (torch.get_float32_matmul_precision, lambda: backends.cuda.matmul.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    return found


def products(device):
    return (backends.cuda if device == "cuda" else backends.mkldnn).matmul.fp32_precision


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_setting_reads_and_inherits_as_if_it_had_not_been_borrowed(device):
    def history(ways, borrow):
        reset()
        for way in ways[:-1]:
            WAYS[way]()
        if borrow:
            with full_precision(torch.device(device)):
                assert products(device) in ("ieee", "none")
        before = readings()
        WAYS[ways[-1]]()
        return before, readings()

    for ways in itertools.product(WAYS, repeat=3):
        assert history(ways, borrow=True) == history(ways, borrow=False), ways


@pytest.mark.parametrize("way", ["all", "cuda-products", "allow", "high", "medium"])
def test_both_apis_agree_meanwhile_and_an_error_gives_the_settings_back(way):
    WAYS[way]()
    before, inside = readings(), []

    def fail():
        with full_precision(torch.device("cuda")):
            inside.extend(readings())
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert inside[2:] == ["ieee", "ieee", "highest", False]
    assert readings() == before


def test_a_thread_that_leaves_does_not_take_the_precision_from_one_that_stays():
    WAYS["high"]()
    before, entered, left, seen = readings(), threading.Event(), threading.Event(), []

    def second():
        with full_precision(torch.device("cuda", 1)):
            entered.set()
            left.wait(60)
            seen.append(products("cuda"))

    with full_precision(torch.device("cuda", 0)):
        (thread := threading.Thread(target=second)).start()
        entered.wait(60)
    left.set()
    thread.join()
    assert seen == ["ieee"]
    assert readings() == before
