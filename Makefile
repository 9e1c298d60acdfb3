PYTHON ?= python3
# The modules of benchmarks/ that `make bench` runs. By default, those that suit the device.
BENCHMARKS ?=
BIN := .venv/bin
READY := .venv/.ready
VENDOR := .venv/vendor/.ready
NEXT := .venv-next
# Its modules are compiled to bytecode as they are first imported, since most never are.
NEXT_PYTEST := PYTHONDONTWRITEBYTECODE= $(NEXT)/bin/pytest
WRITER := $(BIN)/uv run --quiet --isolated --no-project -p $(BIN)/python
LLAMA := build/llama
ENGINES := $(addprefix tests/,next plugin engine layers mtp draft server wemm ascend)
QUICK := tests/checkpoint tests/corpora tests/files tests/kernels tests/ops tests/test_deployment.py \
	tests/plugin/test_binding.py tests/ascend/test_double.py tests/cli/test_fit.py tests/cli/test_head.py \
	tests/cli/test_serve.py tests/mtp/test_draft_vocab.py tests/quantizer/test_calibration.py \
	tests/quantizer/test_rounding.py tests/quantizer/test_sources.py \
	tests/released/test_interface.py tests/server/test_prompt.py tests/wemm/test_encode.py

.PHONY: setup demo demo-ascend test test-quick test-install test-manifest test-writers test-next test-next-all test-gpu-double families lint llama bench chart lock

setup: $(READY) $(VENDOR)

$(READY): setup.py scripts/setup_env.py requirements/cpu.lock requirements/tools.in
	$(PYTHON) scripts/setup_env.py .venv
	touch $@

$(VENDOR): $(READY) scripts/fetch_vendor.py requirements/vendor.txt
	$(BIN)/python scripts/fetch_vendor.py requirements/vendor.txt $(@D)
	touch $@

demo: setup
	$(BIN)/python -m examples.demo

demo-ascend: setup
	$(BIN)/python -m examples.demo_ascend

# Starting an engine takes one core, so two files run at a time.
test: setup
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-quick: setup
	$(BIN)/pytest -n 2 --dist loadfile $(QUICK)

test-install: setup
	$(BIN)/pytest tests/install

# Each quantizer writes its tiny checkpoints in tests/data again, and the plugin reads those.
test-writers: setup
	$(WRITER) --with llmcompressor==0.15.0 python -m tests.data.llm_compressor.write_presets
	$(WRITER) --with auto-round==0.16.1 python -m tests.data.auto_round.write
	GPTQMODEL_CPU_WORKERS=2 $(WRITER) --with gptqmodel==7.7.0 --with torchvision \
		python -m tests.data.gptqmodel.write
	$(WRITER) --with nvidia-modelopt==0.49.0 --with torch==2.13.0 --with transformers==5.14.1 \
		--with accelerate python -m tests.data.modelopt.write
	$(BIN)/pytest tests/layers/test_real_writers.py

test-manifest: setup
	$(BIN)/uv tool run --quiet kubernetes-validate==1.37.0 --strict docker/kubernetes.yaml

$(NEXT)/.ready: setup.py scripts/fetch_vendor.py requirements/next.lock requirements/next-vendor.txt | $(READY)
	rm -rf $(NEXT)
	$(BIN)/uv venv -q -p $(BIN)/python $(NEXT)
	$(BIN)/uv pip install -q -p $(NEXT) --no-deps --require-hashes -r requirements/next.lock
	$(BIN)/uv pip install -q -p $(NEXT) --no-deps -e .
	$(BIN)/python scripts/fetch_vendor.py requirements/next-vendor.txt $(NEXT)/vendor
	touch $@

test-next: $(NEXT)/.ready
	$(NEXT_PYTEST) -n 2 --dist loadfile @tests/next/share.txt

test-next-all: $(NEXT)/.ready
	$(NEXT_PYTEST) -n 2 --dist loadfile $(ENGINES)

# The engine tests that are marked `cuda`, on a test double of an H100.
test-gpu-double: $(NEXT)/.ready
	GPU_DOUBLE=1 $(NEXT_PYTEST) -n 2 -m "cuda and engine"

# Every model family in every format. It rewrites the tables in docs/families.md.
families: setup $(NEXT)/.ready
	$(BIN)/python -m tests.families.sweep
	$(BIN)/python -m tests.families.calibration
	$(BIN)/python -m tests.families.planned
	$(BIN)/python -m tests.families.flagships
	PYTHONDONTWRITEBYTECODE= $(NEXT)/bin/python -m tests.families.flagships
	$(BIN)/pytest $(addprefix tests/families/variants/test_,gpt_oss.py block_drafters.py glm_and_deepseek.py)
	$(NEXT_PYTEST) tests/families/variants

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# llama.cpp, compiled for this machine, as a rival in `make bench`.
# GCC 12 takes llama.cpp's AMX tile configuration for dead stores, and it crashes without them.
llama: setup
	$(BIN)/uv venv -q --clear $(LLAMA)
	CXXFLAGS="$$CXXFLAGS -fno-tree-dse -fno-dse" \
	$(BIN)/uv pip install -q -p $(LLAMA) --no-cache --no-binary llama-cpp-python -r requirements/llama.txt

bench: setup
	$(BIN)/python -m benchmarks $(BENCHMARKS)
	$(MAKE) chart

chart: setup
	$(BIN)/uv run --quiet --isolated --no-project --with matplotlib python -m benchmarks.chart

lock: setup
	$(BIN)/uv pip compile setup.py requirements/cpu.in --override requirements/overrides.in \
		--universal --python-version 3.10 --generate-hashes --no-annotate \
		--custom-compile-command "make lock" --quiet -o requirements/cpu.lock
	$(BIN)/uv pip compile setup.py requirements/next.in \
		--universal --python-version 3.11 --generate-hashes --no-annotate \
		--custom-compile-command "make lock" --quiet -o requirements/next.lock
