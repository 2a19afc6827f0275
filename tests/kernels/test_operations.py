"""What holds for every operation: its records match the C++ structs, and it falls back on its own."""

import dataclasses
import importlib
import subprocess
from pathlib import Path

import pytest
import torch

import altopt
from altopt.cli import main
from altopt.kernels.backends import Backend, select_backend
from altopt.kernels.operation import all_operations
from altopt.kernels.records import Record
from altopt.kernels.sgd import spec as sgd_spec
from altopt.kernels.sgd import triton as sgd_triton
from tests.training import parameters, relative_error, train
from tests.variants import compiled, on

CSRC = Path(__file__).parents[2] / "csrc"
KINDS = {
    "pointer": "std::is_pointer_v<{}>",
    "int": "std::is_same_v<{}, int64_t>",
    "double": "std::is_same_v<{}, double>",
}


def native_records():
    """All but those that only Triton reads."""
    folder = Path(altopt.__file__).parent / "kernels"
    paths = [path for path in folder.rglob("*.py") if "triton" not in str(path.relative_to(folder))]
    names = (".".join(path.relative_to(folder).with_suffix("").parts) for path in paths)
    values = (value for name in names for value in vars(importlib.import_module(f"altopt.kernels.{name}")).values())
    return {value.name: value for value in values if isinstance(value, Record)}


def compiler_errors(records):
    lines = ["#include <type_traits>", "#include <cstddef>"]
    lines += [f'#include "common/{header.name}"' for header in sorted(CSRC.glob("common/*.h"))]
    for record in records:
        struct = f"altopt::{record.name}"
        lines.append(f'static_assert(sizeof({struct}) == {8 * len(record)}, "size of {record.name}");')
        for index, (kind, field) in enumerate(record.fields):
            has_kind = KINDS[kind].format(f"decltype(std::declval<{struct}>().{field})")
            lines.append(f'static_assert(offsetof({struct}, {field}) == {8 * index} && {has_kind}, "{field}");')
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{CSRC}", "-x", "c++", "-"]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stderr


def test_each_struct_is_its_record_field_by_field():
    records = native_records()
    assert {"AdamRecord", "PairRecord", "SlabRecord", "DrawRecord"} <= records.keys()
    assert not compiler_errors(records.values())


@pytest.mark.parametrize("wrong", ["double keep lr; int stochastic", "double lr keep stochastic", "double lr keep"])
def test_a_record_that_differs_is_noticed(wrong):
    assert "static assertion failed" in compiler_errors([Record("Move", wrong)])


@compiled
def test_each_backend_has_every_operation(variant):
    operations = all_operations()
    assert len(operations) >= 12
    borrowed = [
        each.name for each in operations if variant.backend.implementation(each.family, each.name)[0] != variant.backend
    ]
    assert not borrowed


@pytest.fixture
def _without_sgd(monkeypatch):
    monkeypatch.setattr(sgd_spec, "sgd_update", dataclasses.replace(sgd_spec.sgd_update, record=None))
    monkeypatch.delattr(sgd_triton, "sgd_update")
    select_backend.cache_clear()
    yield
    select_backend.cache_clear()


@on("cpp", "triton", "cuda")
@pytest.mark.usefixtures("_without_sgd")
def test_a_missing_operation_alone_comes_from_the_next_backend(variant):
    def run(backend):
        params = parameters((4, 20), (12, 4), (7,), device=variant.device)
        return train(altopt.ScaledSGD(zip(("lora_A", "lora_B", "bias"), params, strict=True), 0.1, backend=backend), 2)

    assert relative_error(run(variant.name), run("reference")) < 1e-5
    assert variant.backend.implementation("sgd", "sgd_update")[0] == Backend("reference")
    assert variant.backend.implementation("lora", "step_pairs")[0] == variant.backend


@pytest.mark.usefixtures("_without_sgd")
def test_check_shows_what_a_backend_borrows(capsys, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check"]) == 0
    assert "takes sgd_update from the reference backend" in capsys.readouterr().out
