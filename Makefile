PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-quick check bench bench-engine screenshots setup setup-light setup-quick setup-dev

run: setup-light
	@$(BIN)/thinkchat $(ARGS)

test: setup-dev
	$(BIN)/pytest $(ARGS)

test-quick: setup-quick
	$(BIN)/pytest --quick --numprocesses auto --dist loadfile $(ARGS)

check: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup-dev
	$(BIN)/python -m benchmarks $(ARGS)

bench-engine: setup-dev
	$(BIN)/python -m benchmarks.same_source $(ARGS)

screenshots: setup-dev
	$(BIN)/python -m scripts.screenshots $(ARGS)

setup:
	@$(PYTHON) scripts/setup_env.py

setup-light:
	@$(PYTHON) scripts/setup_env.py --light

setup-quick:
	@$(PYTHON) scripts/setup_env.py --quick

setup-dev:
	@$(PYTHON) scripts/setup_env.py --dev
