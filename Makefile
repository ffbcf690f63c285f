# Each target sets up what it needs in .venv.
PYTHON ?= python3
OLDEST_DASK := $(shell sed -n 's/.*"distributed>=\([0-9.]*\),.*/\1/p' pyproject.toml)
OLDEST_JOBQUEUE := $(shell sed -n 's/.*"dask-jobqueue>=\([0-9.]*\),.*/\1/p' pyproject.toml)
OLDEST_NVML := $(shell sed -n 's/.*"nvidia-ml-py>=\([0-9.]*\)".*/\1/p' pyproject.toml)
TASKS ?= 10000
JOBS ?= 10000
NEWEST_PYTHON := 3.15
# The Debian releases whose Slurm is tested beside the host's
NEWEST_SLURM := .venv/slurm-forky
OLDER_SLURM := .venv/slurm-trixie
PIP := .venv/bin/python -m pip install --quiet
PYTEST := .venv/bin/python -m pytest -q
SANDBOX := $(shell [ "$$(id -u)" = 0 ] && [ -x /usr/sbin/slurmctld ] && echo tests/slurm/sandbox)
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: test-one-by-one test-side-by-side
.PHONY: compiled environments demo test test-gpu test-slurm test-newest-slurm test-older-slurms test-heavy test-slow test-oldest test-cuda test-pythons lint benchmark
.PHONY: other-environments test-types chaos chaos-cluster chaos-queue

demo: .venv/has-demo
	sh examples/demo.sh

# As an install does. Where Python is told to write no bytecode, each new process would compile the source again.
compiled: .venv/has-package
	.venv/bin/python -m compileall -q src tests

# The real-GPU tests need a process that has not loaded the stand-in driver.
test: test-gpu compiled
	$(PYTEST) -n 3 --dist loadgroup -m "not slow" tests/unit tests/cluster tests/dask_compat tests/cli

test-slow:
	$(MAKE) --no-print-directory --jobs 2 --output-sync test-slurm test-heavy

test-heavy: .venv/has-test compiled
	$(PYTEST) -n 3 --dist loadgroup -m slow

# Without root and Slurm, these are skipped.
SLURM_TESTS := $(SANDBOX) $(PYTEST) -p no:cacheprovider --disable-warnings tests/slurm
test-slurm: .venv/has-test compiled
	$(SLURM_TESTS)

test-newest-slurm: .venv/has-test compiled $(NEWEST_SLURM)/has-packages
	GPULEASE_TEST_SLURM_BUILD=$(CURDIR)/$(NEWEST_SLURM) $(SLURM_TESTS)

OLDEST := .venv/dask-$(OLDEST_DASK)-jobqueue-$(OLDEST_JOBQUEUE)-nvml-$(OLDEST_NVML)
test-older-slurms: .venv/has-test compiled $(OLDER_SLURM)/has-packages $(OLDEST)
	GPULEASE_TEST_SLURM_BUILD=$(CURDIR)/$(OLDER_SLURM) $(SLURM_TESTS) -m every_slurm
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(SLURM_TESTS) -m every_slurm

test-gpu: .venv/has-test
	$(PYTEST) -m real_gpu tests/real_gpu

test-oldest: .venv/has-test compiled $(OLDEST)
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(PYTEST) -n 3 --dist loadgroup -m oldest

# PyTorch's CUDA build takes 5.5 GB.
test-cuda: .venv-cuda/has-packages
	.venv-cuda/bin/python -m pytest -q tests/cuda

# The wheel on conda-forge's oldest and newest Python. How functions are searched depends on the bytecode of each.
WHEEL_TESTS := -m pytest -q -p no:cacheprovider -o "pythonpath=tests tests/support" tests/pythons/test_pythons.py
test-pythons: .venv-conda-3.11/has-packages .venv-conda-$(NEWEST_PYTHON)/has-packages
	for each in $(^D); do $$each/bin/python -m pip install --quiet --no-deps --force-reinstall . || exit; done
	.venv-conda-3.11/bin/python $(WHEEL_TESTS) -k "not real_gpus"
	.venv-conda-$(NEWEST_PYTHON)/bin/python $(WHEEL_TESTS) tests/pythons/test_lazy_imports.py \
		tests/dask_compat/test_f[ai]*.py tests/unit/test_packing.py tests/unit/test_snapshots.py \
		tests/frameworks/test_hydra.py -k "not pytorch"

test-types: .venv/has-lint .venv/has-test .venv-pyright/has-packages
	PATH=$$PATH:$(CURDIR)/.venv-pyright/bin $(PYTEST) tests/types/test_types.py

# CI runs these two at once. The first often waits, and more processes would only starve each other.
test-one-by-one:
	MAKEFLAGS= $(MAKE) --keep-going test-newest-slurm test-older-slurms test-cuda test-pythons test-types test-oldest

test-side-by-side:
	MAKEFLAGS= $(MAKE) --keep-going test test-heavy

# What both of those install into .venv
environments: .venv/has-test $(OLDEST) compiled

other-environments: $(addsuffix /has-packages,.venv-cuda .venv-conda-3.11 .venv-conda-$(NEWEST_PYTHON) .venv-pyright)

lint: .venv/has-lint
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

chaos: chaos-queue chaos-cluster

chaos-cluster: .venv/has-demo compiled
	PYTHONPATH=tests/support .venv/bin/python -m chaos --tasks $(TASKS)

# It needs root, to be two users.
chaos-queue: .venv/has-demo compiled
	PYTHONPATH=tests/support .venv/bin/python -m chaos.queue --jobs $(JOBS)

benchmark: .venv/has-peers compiled
	.venv/bin/python benchmarks/run.py

.venv/has-package: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) --editable .
	touch $@

.PRECIOUS: .venv/has-%
.venv/has-%: .venv/has-package
	$(PIP) --group $*
	touch $@

.venv-cuda/has-packages: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet --editable . --group cuda
	touch $@

.venv-conda-%/has-packages: pyproject.toml
	@command -v micromamba >/dev/null || { echo "This needs micromamba: install it, and try again." >&2; exit 1; }
	[ -d $(@D) ] || micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=$* "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet . --group pythons
	touch $@

.venv-pyright/has-packages:
	@command -v micromamba >/dev/null || { echo "This needs micromamba: install it, and try again." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge pyright
	touch $@

.venv/slurm-%/has-packages: tests/slurm/unpack | .venv/has-package
	rm -rf $(@D)
	tests/slurm/unpack $* $(@D)
	touch $@

$(OLDEST): | .venv/has-package
	$(PIP) --no-deps --target $@ dask==$(OLDEST_DASK) distributed==$(OLDEST_DASK) dask-jobqueue==$(OLDEST_JOBQUEUE) \
		nvidia-ml-py==$(OLDEST_NVML)
