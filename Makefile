PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STAGE := build/installed

.PHONY: quickstart test test-vllm lint bench

quickstart: $(VENV)/engine.stamp
	$(BIN)/autotune run examples/quickstart.yaml

test: lint
	$(BIN)/pytest

# mypy and import-linter cannot follow the package-dir mapping, so they read an installed copy.
lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target $(STAGE) .
	cd $(STAGE) && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache -p autotune -p hydra_plugins.autotune_hook
	cd $(STAGE) && PYTHONPATH=. $(abspath $(BIN))/lint-imports --no-cache $(CURDIR)/pyproject.toml

test-vllm:
	tests/vllm/setup.sh .venv-vllm
	.venv-vllm/bin/pytest tests/vllm

$(VENV)/%.stamp: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	$(BIN)/python -m compileall -q autotune cache hydra_plugins launchers trials
	touch $@
