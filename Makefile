# Every target sets up .venv first. BasicSR builds on Python 3.10 to 3.12.
PYTHON ?= $(firstword $(foreach v,3.12 3.11 3.10,$(shell python$(v) -V >/dev/null 2>&1 && echo python$(v))) python3)
BIN := .venv/bin

.PHONY: demo test lint gpu

demo: .venv/installed
	$(BIN)/haat demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu

# With torch in place, BasicSR's build does not download a second copy of it.
.venv/installed: requirements.txt pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch torchvision cython wheel "setuptools>=77,<81"
	$(BIN)/pip install -q --no-build-isolation -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q --no-build-isolation -e ".[dev]"
	touch $@
