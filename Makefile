PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,hub,openenv,qlora,ray,tensorboard,wandb,bench

.PHONY: install quickstart test lint

install: .venv/.extras

quickstart: .venv/.core
	$(BIN)/sapwood train quickstart

# The tests start many interpreters, which would each compile Sapwood where bytecode is not written.
test: .venv/.extras
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.extras: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@ .venv/.core
