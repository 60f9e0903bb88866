# Each target sets up what it needs in $(VENV). Only Python 3.11 or 3.12 and make are assumed.
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)

# XGBoost asks for NVIDIA's NCCL, hundreds of megabytes that it uses only across GPUs. So it is
# installed without its dependencies, which the other packages bring anyway.
ALL_BUT_XGBOOST := import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	needs = p["dependencies"] + p["optional-dependencies"]["dev"]; \
	print(*(need for need in needs if not need.startswith("xgboost")), sep="\n")
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: help setup demo test bench lint

help:
	@echo 'make demo            train, split and replay on simulated sensors'
	@echo 'make test ARGS=...   run the tests, passing ARGS to pytest'
	@echo 'make bench           measure thinwire beside the two baselines, in about 25 minutes'
	@echo 'make bench NAME=x    run benchmarks/*/x.py'
	@echo 'make lint            check style and types'
	@echo 'make setup           only install, into $(VENV)'

setup: $(READY)

demo: $(READY)
	@$(BIN)/thinwire demo

# One process for each core, so the libraries get one thread each.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

BENCHMARKS = $(basename $(notdir $(shell grep -l '^if __name__' benchmarks/*/*.py | grep -v baselines/)))
AGAINST_BASELINES := cloud brokers latency link wire fleet
UNKNOWN_NAME = $(filter-out $(BENCHMARKS),$(NAME))
bench: $(if $(UNKNOWN_NAME),,$(VENV)/.bench)
	$(if $(UNKNOWN_NAME),$(error Give NAME= one of: $(BENCHMARKS)))
	@missed=; for name in $(or $(NAME),$(AGAINST_BASELINES)); do \
		$(if $(NAME),,echo "== $$name";) \
		module=$$(ls benchmarks/*/$$name.py | sed 's/.py$$//' | tr / .); \
		$(BIN)/python -m $$module $(ARGS) || missed="$$missed $$name"; \
	done; [ -z "$$missed" ] || { $(if $(NAME),,echo "Missed:$$missed" >&2;) exit 1; }

BENCH_EXTRA := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["bench"])
$(VENV)/.bench: $(READY)
	@$(INSTALL) $$($(BIN)/python -c '$(BENCH_EXTRA)') >&2
	@touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@'$(PYTHON)' -c '$(SUPPORTED)' 2>/dev/null || \
		{ echo 'thinwire needs Python 3.11 or 3.12. Install one, or give PYTHON=PATH.' >&2; exit 2; }
	@'$(PYTHON)' -m venv $(VENV) >&2

$(READY): pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing into $(VENV). The first time takes a minute or two.' >&2
	@$(BIN)/python -c '$(ALL_BUT_XGBOOST)' > $(VENV)/requirements.txt
	@$(INSTALL) --no-warn-conflicts -r $(VENV)/requirements.txt >&2
	@$(INSTALL) --no-deps xgboost -e . >&2
	@touch $@
