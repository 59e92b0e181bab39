PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint docs rules benchmark gpu

# Pass flags with: make train ARGS="--data my_folder"
train: .venv/.installed
	$(BIN)/accelerate launch scripts/train_dcgan.py $(ARGS)

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python docs/make_api.py --check

docs: .venv/.installed-dev
	$(BIN)/python docs/make_api.py

# Breaks each rule in a copy of the code, and checks that a test fails.
rules: .venv/.installed-dev
	$(BIN)/python tests/remove_each_rule.py

benchmark: .venv/.installed
	$(BIN)/python benchmarks/speed.py $(ARGS)

# Installs nothing: PYTHON needs torch, torchvision and accelerate, and no network.
gpu: export PYTHONPATH := $(CURDIR)
gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'There is no CUDA device.')"
	$(PYTHON) tests/gpu_checks.py; checks=$$?; $(PYTHON) benchmarks/speed.py gpu --rounds 5 && exit $$checks

.venv/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -e ".[dev]"
	touch $@
