TORCH ?= torch==2.13.0
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python
CMAKE_FLAGS ?=
PYTEST = -m pytest -n 2 --dist loadfile

.PHONY: demo test test-compilers test-stacks lint sanitize bench kernels clean

demo: $(VENV)/.base
	$(MAKE) kernels
	$(RUN) -m altopt compare

# The second run is on the fake GPU, or on a real one. It alone has the GPU backends' tests, which are slow to emulate.
# Its status is 5 if TESTS has no test for it.
test: $(VENV)/.dev
	$(MAKE) kernels CMAKE_FLAGS=-DALTOPT_EMULATE_CUDA=ON
	$(MAKE) lint
	OMP_NUM_THREADS=1 $(RUN) $(PYTEST) -m 'not gpu(backend=True) and not slow' $(TESTS)
	OMP_NUM_THREADS=1 $(RUN) -m tests.fake_gpu --optional $(PYTEST) -m gpu $(TESTS) $(if $(TESTS),|| test $$? = 5)

# What nvcc and Triton make of the GPU kernels, and the dearest uses of torch.compile.
test-compilers: $(VENV)/.dev
	$(MAKE) kernels CMAKE_FLAGS=-DALTOPT_EMULATE_CUDA=ON
	OMP_NUM_THREADS=1 $(RUN) $(PYTEST) -m 'slow and not gpu(backend=True)'

# Lightning, sentence-transformers, DeepSpeed, the launchers and the YAML front ends, which are slow to install or to start.
test-stacks: $(VENV)/.stacks
	$(MAKE) kernels
	PATH="$(abspath $(VENV))/bin:$$PATH" OMP_NUM_THREADS=1 $(RUN) $(PYTEST) tests/stacks

lint:
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

sanitize: $(VENV)/.dev
	PATH="$(abspath $(VENV))/bin:$$PATH" tests/sanitize.sh

bench: $(VENV)/.dev
	$(MAKE) kernels
	$(RUN) -m pytest benchmarks $(BENCH)

# Builds the compiled modules into the source tree. Ninja redoes only what changed in csrc/.
kernels: export PATH := $(abspath $(VENV))/bin:$(PATH)
kernels:
	cmake -S . -B build/kernels -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release $(CMAKE_FLAGS) \
	  -DPython_EXECUTABLE="$$($(RUN) -c 'import sys; print(sys.executable)')" \
	  -Dpybind11_DIR="$$($(RUN) -m pybind11 --cmakedir)" -DCMAKE_INSTALL_MESSAGE=NEVER
	cmake --build build/kernels
	cmake --install build/kernels --prefix .

clean:
	rm -rf build dist altopt/kernels/native/*.so

# The editable install only links the source tree; `kernels` compiles.
INSTALL = $(RUN) -m pip install --quiet --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace
TORCH_STAMP = $(VENV)/.torch-$(firstword $(shell printf %s '$(TORCH)' | cksum))

$(TORCH_STAMP):
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet '$(TORCH)'
	$(RUN) -m pip install --quiet cmake ninja pybind11
	rm -f $(VENV)/.torch-*
	touch $@

$(VENV)/.base: pyproject.toml $(TORCH_STAMP)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml $(TORCH_STAMP)
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.base

$(VENV)/.stacks: $(VENV)/.dev
	$(INSTALL) --editable '.[stacks]'
	touch $@

include gpu-check.mk
include test-front-ends.mk
include test-oldest.mk
