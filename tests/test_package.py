"""The package as a whole: what it imports, and how it behaves without its compiled modules."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import altopt
from altopt.kernels.backends import select_backend
from tests.training import parameters, train

ROOT = Path(altopt.__file__).parent
METHODS = {"galore", "lora", "vcas", "local", "muon"}
LAYERS = [
    {"_compat"},
    {"_warnings"},
    {"kernels"},
    {"models"},
    {"narrow"},
    {"optim", "head"},
    {"low_rank"},
    METHODS,
    {"foreign"},
    {"recipes"},
    {"hf", "lightning"},
    {"__init__", "cli"},
    {"__main__"},
]
BACKEND_MODULE = re.compile(r"altopt\.kernels\.(\w+\.)?(reference|native|triton|cublas)")


def imports_of(path):
    """Each module or name of altopt's that the file imports at run time."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    guards = [node for node in ast.walk(tree) if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    for_types = {node for guard in guards for node in ast.walk(guard)}
    for node in set(ast.walk(tree)) - for_types:
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names if node.module.startswith("altopt"))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("altopt"))


def test_imports_point_one_way():
    layer_of = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
    wrong = []
    for path in ROOT.rglob("*.py"):
        home = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports_of(path):
            target = (*name.split("."), "__init__")[1]
            upwards = target != home and layer_of.get(target, layer_of["__init__"]) >= layer_of[home]
            names_a_backend = BACKEND_MODULE.match(name) and home not in ("kernels", "cli")
            if (upwards and home != "cli") or names_a_backend:
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not wrong


def test_no_module_is_in_an_import_circle():
    """Imports for types count too. A package's `__init__` only gathers its names."""
    paths = [path for path in ROOT.rglob("*.py") if path.stem != "__init__"]
    modules = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in paths}
    needs = {}
    for module, path in modules.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
        named = {
            name for node in nodes for alias in node.names for name in (node.module, f"{node.module}.{alias.name}")
        }
        needs[module] = named & modules.keys()
    assert set(graphlib.TopologicalSorter(needs).static_order()) == set(modules)


def test_importing_and_a_first_step_load_nothing_heavy_and_start_no_compiler():
    script = """
import sys, torch
torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()  # Whatever torch's own optimizers load is not ours.
before, started = set(sys.modules), []
sys.addaudithook(lambda event, args: started.append(args) if event in ("subprocess.Popen", "os.system") else None)
import altopt
weight = torch.nn.Parameter(torch.randn(80, 80))
weight.grad = torch.randn(80, 80)
optimizer = altopt.AdamW8bit([{"params": [weight], "rank": 64}])
optimizer.step()
loaded = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
print(optimizer.backend, started, sorted(loaded - {"torch"}))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT.parent, check=True)
    assert output.stdout.strip() == "cpp [] ['altopt']"


def test_a_method_loads_when_it_is_first_named():
    script = """
import sys, altopt
def methods():
    return [name for name in ("galore", "local", "lora", "vcas") if f"altopt.{name}" in sys.modules]
print(methods(), set(altopt.__all__) - set(dir(altopt)))
altopt.galore.MemoryReport, altopt.AdamW8bit
print(methods())
from altopt import *
print(methods(), hasattr(altopt, "Adam"))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT.parent, check=True)
    assert output.stdout.splitlines() == ["[] set()", "['galore']", "['galore', 'local', 'lora', 'vcas'] False"]


@pytest.fixture
def _built_without_a_compiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "altopt.kernels.native._cpu_portable", None)
    select_backend.cache_clear()
    yield
    select_backend.cache_clear()


@pytest.mark.usefixtures("_built_without_a_compiler")
def test_without_compiled_modules_auto_warns_once_and_cpp_says_why():
    optimizer = altopt.AdamW8bit(parameters((8, 8)))
    with pytest.warns(altopt.AltoptWarning, match=r"slow path.*without a C\+\+ compiler") as caught:
        assert train(optimizer, 3)[0].all()
    assert (len(caught), optimizer.backend) == (1, "reference")
    with pytest.raises(RuntimeError, match=r"'cpp' cannot run.*without a C\+\+ compiler"):
        train(altopt.AdamW8bit(parameters((8, 8)), backend="cpp"), 1)


def test_a_compiled_step_function_runs_the_same_kernels():
    plain, compiled = (altopt.AdamW8bit([{"params": parameters((80, 80)), "rank": 64}]) for _ in range(2))
    compiled.step = torch.compile(compiled.step, backend="eager")
    assert torch.equal(train(compiled, 3)[0], train(plain, 3)[0])
