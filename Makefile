PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
KUBERNETES := kubernetes-server=1.34.3 kubernetes-client=1.34.3 kubernetes-node=1.34.3 \
	kubernetes-helm etcd
VENUS := $(TRACES)/traces/venus
AXE := axe-core@4.14.1
# See tests/ordering.py.
IN_OUR_ORDER := --dist loadgroup --no-loadscope-reorder

# Tests start many processes, each of which would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-slow test-gpu bench lint install bytecode frameworks kubernetes axe

demo: install
	@$(BIN)/giveway demo

# There are more workers than two cores, since many tests spend their time waiting.
test: bytecode frameworks kubernetes axe
	$(BIN)/pytest -n 6 $(IN_OUR_ORDER) -m "not slow"

test-fast: bytecode
	$(BIN)/pytest -n 4 $(IN_OUR_ORDER) -m fast

test-slow: bytecode frameworks kubernetes axe
	$(BIN)/pytest -n 2 -m "slow and not gpu"
	GIVEWAY_TEST_STORIES=1000 GIVEWAY_TEST_WORLDS=8 $(BIN)/pytest -n 2 \
		tests/engine/test_state_machine.py tests/drivers/kubernetes/test_differential.py

# These run one at a time, on a machine whose GPUs are idle.
test-gpu: install frameworks
	$(BIN)/pytest -m gpu tests/gpu

# TRACES is a folder with the public traces and their checker. Without it, replays are left out.
bench: install frameworks kubernetes
	$(BIN)/python benchmarks/engine.py
	$(BIN)/python benchmarks/million_rows.py
	$(BIN)/python benchmarks/client_start.py
	$(BIN)/python benchmarks/notice_check.py
	$(BIN)/torchrun --nproc-per-node 2 benchmarks/notice_check.py
	$(BIN)/python -m benchmarks.start_estimates
	$(BIN)/python -m benchmarks.one_machine
	$(BIN)/python -m benchmarks.slurm_poll
	$(BIN)/python -m benchmarks.slurm_fidelity
	$(BIN)/python -m benchmarks.dashboard
	$(BIN)/python -m benchmarks.views_over_time
	$(BIN)/python -m benchmarks.measured_use
	$(BIN)/python -m benchmarks.month_of_telemetry
	$(BIN)/python -m benchmarks.kubernetes
	$(BIN)/python -m benchmarks.kubernetes --only claims --nodes 500
ifneq ($(TRACES),)
	$(BIN)/python benchmarks/replay.py "$(TRACES)"
	$(BIN)/python benchmarks/draws.py "$(TRACES)"
	$(BIN)/python benchmarks/deadlines_and_maintenance.py "$(TRACES)"
	$(BIN)/python benchmarks/packing.py "$(TRACES)"
	$(BIN)/giveway simulate "$(VENUS)/jobs.csv" --nodes "$(VENUS)/nodes-tight.csv" --runs .venv/runs.csv
	$(BIN)/python benchmarks/like_jobs.py "$(VENUS)/jobs.csv" .venv/runs.csv
endif

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

# Without this, every worker would compile the same modules at the same moment.
bytecode: .venv/.bytecode

# The demo does without these, since they are large.
frameworks: .venv/.frameworks

# The tests' control plane. Without it they say what they skipped.
kubernetes:
	@[ -n "$$KUBEBUILDER_ASSETS" ] || [ -x .venv/kubernetes/bin/kube-apiserver ] \
		|| { [ -n "$(CONDA)" ] && $(CONDA) create --quiet --yes --prefix "$(CURDIR)/.venv/kubernetes" \
			--override-channels --channel conda-forge $(KUBERNETES); } \
		|| echo "Kubernetes was not installed: that takes micromamba, mamba or conda."

# This checks the pages' accessibility. Without it those tests say what they skipped.
axe:
	@[ -d .venv/axe/node_modules/axe-core ] \
		|| npm install --silent --ignore-scripts --prefix .venv/axe $(AXE) \
		|| echo "axe-core was not installed: that takes npm."

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Giveway needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@

# A module that cannot be collected is left for the tests' own run to report.
.venv/.bytecode: .venv/.installed
	$(BIN)/python -m compileall -q src
	-$(BIN)/pytest --collect-only -qqq >/dev/null
	@touch $@

# The import compiles that part of PyTorch which many tests load at once.
.venv/.frameworks: .venv/.installed
	$(INSTALL) ipykernel optuna torchdata --editable '.[pytorch,lightning,transformers,deepspeed]'
	$(BIN)/python -c 'import torch._dynamo, torch.distributed.checkpoint, torch.distributed.run'
	@touch $@
