PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: certify test lint docs gpu

certify: $(VENV)/.core
	$(BIN)/refgrad certify

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.core
	$(BIN)/python docs/generate_ops.py > docs/ops.md

gpu: $(VENV)/.cuda
	$(BIN)/refgrad sweep gpu --jobs 8 --out out/gpu
	$(BIN)/refgrad bench --core --backend gpu --json out/gpu/speed.json

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.cuda: $(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
