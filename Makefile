PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST_IN_PARALLEL := $(BIN)/python -m pytest --maxprocesses 4 --dist worksteal
BIOME := npx --yes @biomejs/biome@2.6.11
OLDEST := build/oldest
OLDEST_TESTS ?= $(addprefix tests/writer/,capture identity libraries lightning loader transformers \
	resume/test_frameworks.py resume/test_loaders.py test_replicas.py)

.DEFAULT_GOAL := help
.PHONY: help demo demo-resume demo-suite test test-quick test-oldest test-slurm torture bench
.PHONY: lint format lint-pages aggregate clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-13s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

demo: $(VENV)/.demo ## Train on 3 ranks with the aggregator beside them, and check the numbers
	@$(BIN)/python -m examples.demo

demo-resume: $(VENV)/.demo-resume ## Kill 3 generating workers, finish on 2, and check the outputs
	@$(BIN)/python -m examples.demo_resume

demo-suite: $(VENV)/.demo-resume ## Evaluate 3 checkpoints on 2 tasks, and make the table
	@$(BIN)/python -m examples.demo_suite

# Without bytecode, every worker and every program that a test starts compiles the source again.
test test-quick test-oldest test-slurm torture: export PYTHONDONTWRITEBYTECODE =
# Each core already has a worker, so the libraries' idle threads must not spin.
test test-quick: export OPENBLAS_NUM_THREADS = 1
test test-quick: export OMP_WAIT_POLICY = PASSIVE

# One worker more than there are cores, since many slow tests wait for a server or a time-out.
test: $(VENV)/.dev ## Run every test (ARGS goes to pytest)
	$(PYTEST_IN_PARALLEL) -n $$(($$(getconf _NPROCESSORS_ONLN) + 1)) $(ARGS)

test-quick: $(VENV)/.dev ## Run the tests that are not marked slow
	$(PYTEST_IN_PARALLEL) -n auto -m "not slow" $(ARGS)

test-oldest: $(OLDEST)/.installed ## Test the oldest torch, Lightning, Transformers and Accelerate
	$(OLDEST)/bin/python -m pytest $(OLDEST_TESTS) $(ARGS)

test-slurm: $(VENV)/.dev ## Start a Slurm cluster on this host, and run jobs under it
	$(BIN)/python -m pytest tests/slurm/test_slurm.py $(ARGS)

torture: $(VENV)/.dev ## Run the fault tests in full, and print their figures
	GATHERLESS_TORTURE=1 $(BIN)/python -m pytest tests/faults \
		tests/aggregator/analysis/test_estimate.py --timeout 1800 -q -rP $(ARGS)

bench: $(VENV)/.dev ## Run the benchmarks beside their peers (ARGS names some, or is --help)
	@bash -ec 'source .ci/nuscenes-devkit.sh; $(BIN)/python -m benchmarks $(ARGS)'

lint: $(VENV)/.dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lint-pages: ## Run Biome on the JavaScript and CSS, which needs Node (ARGS=--write formats them)
	$(BIOME) check --error-on-warnings $(ARGS)

format: $(VENV)/.dev ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The shell reads DIR from its environment, so that any character may be in it.
aggregate: export GATHERLESS_DIR = $(value DIR)
aggregate: $(VENV)/.core ## Aggregate DIR=... once (ARGS goes to `aggregator run`)
	@test -n "$$GATHERLESS_DIR" || { echo "Name the directory: make aggregate DIR=evals" >&2; exit 2; }
	@$(BIN)/aggregator run $(ARGS) -- "$$GATHERLESS_DIR"

clean: ## Remove the environment and what was built
	rm -rf $(VENV) build dist

$(VENV)/.core: pyproject.toml
	@echo "Installing Gatherless in $(VENV)" >&2
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) --editable . >&2
	@touch $@

$(VENV)/.demo $(VENV)/.demo-resume $(VENV)/.dev: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) "$(TORCH)" --editable ".[$*]"
	@touch $@

$(OLDEST)/.installed: pyproject.toml tests/oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --disable-pip-version-check \
		--requirement tests/oldest.txt --editable ".[text]"
	@touch $@

-include docker/targets.mk
