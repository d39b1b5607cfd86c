PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,hub,openenv,qlora,ray,tensorboard,wandb,bench

WHEELS ?= wheels
GPU_PYTHON_VERSION ?= $(shell $(PYTHON) -c "import sys; print(*sys.version_info[:2], sep='.')")

.PHONY: install quickstart test lint gpu gpu-wheels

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

gpu:
	PYTHON=$(PYTHON) REHEARSE=$(REHEARSE) bash benchmarks/gpu/run.sh $(WHEELS)

gpu-wheels:
	$(PYTHON) benchmarks/gpu/download.py $(WHEELS) $(GPU_PYTHON_VERSION)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.extras: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@ .venv/.core
