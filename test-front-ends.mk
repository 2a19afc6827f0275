# LLaMA-Factory and Axolotl each pin a transformers of their own, so each gets an environment for `make test-stacks`.
# pip installs torch, as it does in $(VENV). uv installs the hundreds of other packages, which takes it seconds.
VERSION_OF_llamafactory = 0.9.5
VERSION_OF_axolotl = 0.19.0
FRONT_ENDS_TORCH = torch==2.13.0

test-stacks: .venv-llamafactory/.installed .venv-axolotl/.installed

# PyPI's torchvision, and the compiled part of torchaudio, do not load beside the CPU build of torch. Text needs neither.
.venv-%/.installed: test-front-ends.mk | $(TORCH_STAMP)
	$(RUN) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile '$(FRONT_ENDS_TORCH)' uv
	echo torchvision > $(@D)/excludes.txt
	$(@D)/bin/uv pip install --quiet --python $(@D) --excludes $(@D)/excludes.txt '$(FRONT_ENDS_TORCH)' $*==$(VERSION_OF_$*) \
	  --editable . --config-settings-package altopt:wheel.cmake=false --config-settings-package altopt:editable.mode=inplace
	rm -f $(@D)/lib/python*/site-packages/torchaudio/lib/*.so
	touch $@
