# Installs nothing, so it works offline: it takes .venv if there is one, else the system's Python and its torch.
# A CPU build of torch gets the fake GPU, for a dry run.
GPU_RESULTS ?= results/gpu
GPU_CHECK ?=

.PHONY: gpu-check
gpu-check:
	$(if $(wildcard $(RUN)),$(RUN),$(PYTHON)) -m tests.fake_gpu --optional -m benchmarks.gpu_check '$(GPU_RESULTS)' $(GPU_CHECK)
