PYTHON ?= python3
# The version that the tests are developed on. Any torch from 2.11 on is supported.
TORCH ?= torch==2.13.0
BENCH ?= checkpoint checkpoint_ranks checkpoint_plan placement training training_pretrained training_corpus run_overhead recovery scale goodput
FAULTS ?= 100
# For the checkpoint benchmark of test-gpu, such as --dir /mnt/nvme --gib 1.5.
GPU_BENCH_OPTIONS ?=
BIN := .venv/bin

.PHONY: demo test lint unit images nfs e2e chaos test-gpu bench cluster-up cluster-down generate

demo: .venv/.dev
	$(BIN)/python -m e2e demo

# The first two each keep one core busy.
test: .venv/.dev
	$(MAKE) --jobs=2 lint images
	$(MAKE) unit
	$(MAKE) nfs
	$(MAKE) e2e

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: .venv/.dev .venv/.transformers-4
	$(BIN)/pytest tests -m "not gpu and not nfs" --numprocesses=2 --dist=loadfile --durations=10

images: .venv/.dev
	$(BIN)/python -m e2e prepare

nfs: .venv/.dev
	$(BIN)/python -m e2e nfs

e2e: .venv/.dev
	$(BIN)/pytest e2e -v --durations=10

chaos: .venv/.dev
	$(BIN)/python -m e2e chaos --faults $(FAULTS) $(if $(SEED),--seed $(SEED))

test-gpu: .venv/.bench
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device')"
	$(BIN)/pytest tests -m gpu --numprocesses=auto --maxprocesses=8
	$(BIN)/python -m benchmarks.checkpoint --device cuda $(GPU_BENCH_OPTIONS)

bench: .venv/.bench
	@missed=0; for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name || missed=1; done; exit $$missed

cluster-up: .venv/.dev
	$(BIN)/python -m e2e up

cluster-down: .venv/.dev
	$(BIN)/python -m e2e down

# Files that are generated from Python. A test fails when one is out of date.
generate: .venv/.dev
	$(BIN)/python -m tools.generate

.venv/.dev: pyproject.toml
	@echo "Installing Drawbar and its tools into .venv (a few minutes the first time)"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

.venv/.bench: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	@touch $@

# Many servers still read models with it. Only tests/train/test_older_readers.py puts it on a path.
.venv/.transformers-4: .venv/.dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/transformers-4 \
		transformers==4.57.6 'huggingface_hub==0.36.*' 'tokenizers==0.22.*'
	@touch $@
