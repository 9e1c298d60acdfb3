PYTHON ?= python3
# The modules of benchmarks/ that `make bench` runs. These two need no model and no vLLM.
BENCHMARKS ?= linear head
BIN := .venv/bin
READY := .venv/.ready
VENDOR := .venv/vendor/.ready

.PHONY: setup demo test lint bench lock

setup: $(READY) $(VENDOR)

$(READY): setup.py scripts/setup_env.py requirements/cpu.lock requirements/tools.in
	$(PYTHON) scripts/setup_env.py .venv
	touch $@

$(VENDOR): $(READY) scripts/fetch_vendor.py requirements/vendor.txt
	$(BIN)/python scripts/fetch_vendor.py $(@D)
	touch $@

demo: setup
	$(BIN)/python -m examples.demo

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

lock: setup
	$(BIN)/uv pip compile requirements/cpu.in --override requirements/overrides.in \
		--universal --python-version 3.10 --generate-hashes --no-annotate \
		--custom-compile-command "make lock" --quiet -o requirements/cpu.lock
