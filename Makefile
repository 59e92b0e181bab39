PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-fast test-oldest test-newest test-colab lint docs rules benchmark gpu

# Pass flags with: make train ARGS="--data my_folder"
train: .venv/.installed
	$(BIN)/accelerate launch scripts/train_dcgan.py $(ARGS)

# Three workers keep two cores busy while a test waits for its processes.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile $(ARGS)

# The core: layouts, turns, layers, losses, settings and continuing.
FAST_TESTS = any_network continuing dealing global_gradients layers losses precision private_names settings structure turns
test-fast: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile $(FAST_TESTS:%=tests/test_%.py) $(ARGS)

# The main tests on other versions, each in an environment of its own under ENVS.
# The oldest versions need Python 3.10 or 3.11: make test-oldest PYTHON=python3.10
ENVS ?= build
MAIN_TESTS ?= compatibility continuing two_ranks precision launch machines notebook logging wandb_runs comparing \
	scoring fetching data_tables settings
PINS_oldest = $(shell sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml)
PINS_newest = --upgrade --upgrade-strategy eager
PINS_colab = torch==2.11.0 torchvision==0.26.0 accelerate==1.15.0 wandb==0.28.1 datasets==4.8.5 huggingface-hub==1.33.0

test-oldest test-newest test-colab: test-%: $(ENVS)/%/.pinned
	OMP_NUM_THREADS=1 $(ENVS)/$*/bin/pytest $(MAIN_TESTS:%=tests/test_%.py) $(ARGS)

$(ENVS)/%/.pinned: pyproject.toml Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(PINS_$*) -e . pytest hypothesis ipykernel markdown-it-py nbclient
	touch $@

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

# Installs nothing, so that it uses the torch that PYTHON has for the GPU.
gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(PYTHON) benchmarks/gpu.py $(ARGS)

.venv/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -e ".[dev]"
	touch $@
