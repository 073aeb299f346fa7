PYTHON ?= python3
BIN := .venv/bin
OTHER_TORCHES := 2.11 2.14

.PHONY: test lint demo examples bench format versions

test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup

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
	$(BIN)/python docs/examples/resnet.py
	$(BIN)/torchrun --standalone --nproc-per-node 2 docs/examples/distributed.py --fsdp

# The tests on other releases of PyTorch, which do not pass yet. Each takes several GB.
versions: $(addprefix test-on-,$(OTHER_TORCHES))

test-on-%:
	$(PYTHON) -m venv build/torch-$*
	build/torch-$*/bin/pip install --quiet torch==2.13.0 --editable ".[dev]"
	build/torch-$*/bin/pip install --quiet "torch==$*.*"
	build/torch-$*/bin/pytest -q -n 2 --dist loadgroup

bench: .venv/installed
	$(BIN)/python -m bench

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
