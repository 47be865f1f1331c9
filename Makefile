PYTHON ?= python3
BIN := .venv/bin
# A folder with GSM8K's train.jsonl and test.jsonl; without one the benchmark takes openai/gsm8k from the Hub.
GSM8K ?= $(wildcard ../shared/data/gsm8k)
export GSM8K

.PHONY: install quickstart lint test test-all bench

install: .venv/installed-dev

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

quickstart: install
	$(BIN)/accelerate launch recipes/grpo.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -m "not slow"

test-all: lint
	$(BIN)/pytest

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.throughput $(ARGS)
	$(BIN)/python -m benchmarks.learning
