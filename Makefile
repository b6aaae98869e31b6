PYTHON ?= python3
# For onnxruntime and CatBoost, which have no build for Python 3.15.
PYTHON_3_14 ?= python3.14
# The torch to install. A requirement and pip options may go here, to choose a build.
TORCH ?= torch
BIN := .venv/bin

.PHONY: train test test-onnxruntime lint

train: .venv/.all
	$(BIN)/adaptnet train $(ARGS)

# Many tests start a command, which should find bytecode even where Python writes none.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# The same tests, with each exported ONNX file also run in onnxruntime.
test-onnxruntime: .venv-onnxruntime
	$(MAKE) test ARGS='--onnxruntime-python=$(CURDIR)/.venv-onnxruntime/bin/python $(ARGS)'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A stamp for each set of extras.
.venv/.%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("adaptnet needs Python 3.15 or newer. Name one: make PYTHON=python3.15")'
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet $(TORCH) --editable '.[$*]'
	touch $@

# An environment without adaptnet, for one dependency group of pyproject.toml.
.venv-%: pyproject.toml
	$(PYTHON_3_14) -m venv --clear $@
	$@/bin/pip install --quiet --group $* || (rm -r $@ && false)
