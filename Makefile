# Each target sets up what it needs in .venv. Only Python 3.11+ and make must be there.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: demo test oldest lint bench lock

demo: .venv/.core
	$(BIN)/turnfold demo

# Many tests wait for a server or a browser, so there are more workers than cores. Many also start
# Python anew, which is slow unless it may keep the bytecode of what it imports.
test: .venv/.all
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3 --dist worksteal --quiet $(ARGS)

# The tests again, with each dependency at the lower bound that pyproject.toml gives it.
oldest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OLDEST)
	grep -oE '"[a-z0-9-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml \
		| sed -E 's/"//; s/\[.*\]//; s/>=/==/' > $(OLDEST)/bounds.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST)/bin/python \
		--constraint $(OLDEST)/bounds.txt --group dev --editable '.[all]'
	$(OLDEST)/bin/pytest --quiet $(or $(ARGS),--numprocesses 2)

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.all
	$(BIN)/python -m benchmarks.speed

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --universal \
		--python-version 3.11 --no-header --no-annotate --output-file requirements.lock

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.core: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --constraint requirements.lock --editable .
	touch $@

.venv/.all: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --requirement requirements.lock --editable .
	touch $@ .venv/.core
