PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := --config examples/configs/demo.yaml
SLOW := restarts devices test_docs.py test_cli*.py *_sharded.py test_serving.py test_library.py test_onnx.py
SLOW += test_any_network.py test_compare.py test_kept_networks.py test_limits.py test_other_datasets.py
SLOW += test_package.py test_published.py test_real.py test_tee.py

.PHONY: demo quick test lint docs gpu

demo: $(VENV)/.installed-demo
	$(BIN)/lightning-utils fit $(DEMO)
	$(BIN)/lightning-utils test $(DEMO) --ckpt_path last

quick: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/pytest -n 2 --dist worksteal -q --first-cases $(SLOW:%='--ignore-glob=*/%')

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
