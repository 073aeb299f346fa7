PYTHON ?= python3
BIN := .venv/bin
OTHER_TORCHES := 2.11 2.12 2.14 2.15 2.16

.PHONY: test test-slow test-cuda lint demo examples bench format versions

test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest -q -n 2 -m slow

# On a real GPU if there is one, and otherwise on the dry one. The environment takes about 6 GB.
test-cuda: build/cuda/installed
	build/cuda/bin/python -m tests.cuda.dry --unless-real --gpu h100 --devices 2 -m pytest -q -n 2 -m cuda

build/cuda/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.14.1 --editable ".[dev]"
	touch $@

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

demo: .venv/installed
	$(BIN)/python docs/examples/finetune.py

examples: demo
	$(BIN)/python docs/examples/lora.py
	$(BIN)/python docs/examples/sft_and_dpo.py
	$(BIN)/python docs/examples/resnet.py
	$(BIN)/torchrun --standalone --nproc-per-node 2 docs/examples/distributed.py --fsdp

# The tests on the other supported releases of PyTorch. Each takes about 6 GB under build/.
versions: $(addprefix test-on-,$(OTHER_TORCHES))

test-on-%: build/torch-%/installed
	build/torch-$*/bin/python -m pytest -q -n 2 --dist loadgroup

.PRECIOUS: build/torch-%/installed
build/torch-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "torch==$*.*" --editable ".[dev]"
	touch $@

bench: .venv/installed
	$(BIN)/python -m bench

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
