#!/bin/sh
# Runs every test of the C++ and emulated CUDA kernels under AddressSanitizer and UBSan. It needs GCC, and the
# environment of `make test` activated. Arguments go to pytest. It works on a copy, so the normal modules stay.
set -eu
cd "$(dirname "$0")/.."
tree=build/sanitize/tree

cmake -S . -B build/sanitize -G Ninja --log-level=WARNING -DCMAKE_INSTALL_MESSAGE=NEVER \
  -DALTOPT_SANITIZE=ON -DALTOPT_EMULATE_CUDA=ON -DALTOPT_CUDA=OFF \
  -DPython_EXECUTABLE="$(command -v python)" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build build/sanitize
rm -rf $tree
mkdir $tree
tar -c --exclude='*.so' --exclude=__pycache__ altopt tests pyproject.toml | tar -x -C $tree
cmake --install build/sanitize --prefix $tree
cd $tree

# Python is not built with the sanitizers, so their runtime has to load first. It never frees everything, either.
runtimes="$(${CXX:-g++} -print-file-name=libasan.so) $(${CXX:-g++} -print-file-name=libstdc++.so)"
LD_PRELOAD=$runtimes ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 PYTHONPATH=. CUDA_VISIBLE_DEVICES= \
  exec python -m pytest --capture=sys -k 'cpp or cuda' --ignore=tests/gpu_compile --ignore=tests/emulation "$@"
