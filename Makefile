PYTHON_VERSION := $(shell cat .python-version)
ifeq ($(OS),Windows_NT)
PYTHON ?= python
VENV_BIN := .venv/Scripts
else
PYTHON ?= $(if $(shell command -v python$(PYTHON_VERSION)),python$(PYTHON_VERSION),python3)
VENV_BIN := .venv/bin
endif
IS_SUPPORTED := -c 'import sys; sys.exit(sys.version_info < (3, 15))'
# DVC needs a plugin for each kind of remote, such as dvc[s3].
DVC_CONFIG := $(wildcard .dvc/config .dvc/config.local)
DVC_PLUGINS := $(sort $(shell sed -nE \
  's,^[[:space:]]*url *= *.?(azure|gdrive|gs|hdfs|oss|s3|ssh|webdav|webhdfs)s?://.*,"dvc[\1]",p' \
  $(DVC_CONFIG) < /dev/null))

.PHONY: repro

# The stages call `python`. The shell sets PATH, since make's own separator differs on Windows.
repro: .venv/ready
	@$(VENV_BIN)/python -m svmflow.cli.repository init
	PATH="$$PWD/$(VENV_BIN):$$PATH" $(VENV_BIN)/python -m dvc repro
	@$(VENV_BIN)/python -m svmflow.cli.repository prepare

.venv/ready: requirements.txt $(DVC_CONFIG)
	@$(PYTHON) $(IS_SUPPORTED) || { echo "svmflow needs Python 3.15 or newer: make PYTHON=/path/to/python3.15" >&2; exit 1; }
	@test ! -e .venv/pyvenv.cfg || $(VENV_BIN)/python $(IS_SUPPORTED) || $(PYTHON) -m venv --clear .venv
	test -e $(VENV_BIN)/pip || $(PYTHON) -m venv .venv
	$(VENV_BIN)/python -m pip install --quiet --requirement requirements.txt $(DVC_PLUGINS) $(EDITABLE)
	@touch $@

# The rest is only for svmflow's own repository.
EDITABLE := --editable .

# The slow suites start DVC, pip, Dask or a browser. `make test MARKERS=` runs them too.
MARKERS ?= not slow

.PHONY: test

test: .venv/ready-to-test
	$(VENV_BIN)/python -m ruff check .
	$(VENV_BIN)/python -m ruff format --check .
	$(VENV_BIN)/python -m mypy
	$(VENV_BIN)/python -m pytest --numprocesses 2 --dist worksteal -m '$(MARKERS)'

.venv/ready-to-test: .venv/ready requirements-dev.txt
	$(VENV_BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	@touch $@
