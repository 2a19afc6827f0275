# `make test` on the oldest versions that pyproject.toml allows, in an environment of their own.
# Triton 3.6's interpreter does not run on numpy 2.4.
OLDEST_TORCH = torch==2.11.0
OLDEST = triton==3.6.0 transformers==5.17.0 peft==0.21.0 accelerate==1.14.0 trl==1.12.0 'numpy<2.4'
OLDEST_VENV = .venv-oldest

.PHONY: test-oldest
test-oldest: $(OLDEST_VENV)/constraints.txt
	PIP_CONSTRAINT='$(abspath $<)' $(MAKE) test VENV=$(OLDEST_VENV) TORCH=$(OLDEST_TORCH)

$(OLDEST_VENV)/constraints.txt: test-oldest.mk
	mkdir -p $(@D)
	printf '%s\n' $(OLDEST_TORCH) $(OLDEST) > $@
	rm -f $(@D)/.dev
