PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint soak bench bench-scale brokers brokers-stop

# ARGS goes to the command, as in: make test ARGS="-k kafka"

run: .venv/installed
	$(BIN)/mqproxy run $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 4 $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m tests.faults.soak $(SEED:%=--seed %) $(FAULTS:%=--faults %) $(BACKEND:%=--backend %)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)
	@echo "For many connections, deep backlogs, floods and switches: make bench-scale"

bench-scale: .venv/installed-dev
	$(BIN)/python -m benchmarks.scale $(ARGS)

brokers: .venv/installed-dev
	$(BIN)/python -m tests.brokers up $(ARGS)

brokers-stop: .venv/installed-dev
	$(BIN)/python -m tests.brokers down $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-dev: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch .venv/installed $@
