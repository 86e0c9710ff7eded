PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := --config examples/configs/demo.yaml

.PHONY: demo test lint docs gpu

demo: $(VENV)/.installed-demo
	$(BIN)/lightning-utils fit $(DEMO)
	$(BIN)/lightning-utils test $(DEMO) --ckpt_path last

test: lint docs
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

gpu: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
