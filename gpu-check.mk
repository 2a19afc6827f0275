# Installs nothing, so it works offline: it takes .venv if there is one, else the system's Python and its torch.
GPU_RESULTS ?= results/gpu

.PHONY: gpu-check
gpu-check:
	$(if $(wildcard $(RUN)),$(RUN),$(PYTHON)) benchmarks/gpu_check.py '$(GPU_RESULTS)'
