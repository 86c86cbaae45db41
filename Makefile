PYTHON ?= python3
BIN = .venv/bin
RUNNABLE = .venv/.runnable
INSTALLED = .venv/.installed

.PHONY: run test lint interop bench

run: $(RUNNABLE)
	$(BIN)/envusers run -u 2000 --max-turns 8 --think-min 1 --think-max 4 --hold

test: $(INSTALLED)
	$(BIN)/pytest -n 4 --dist worksteal --ignore tests/interop

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real servers and clients each get an environment of their own, since their dependencies conflict.
interop: $(INSTALLED) .venv-openenv/.installed .venv-mcp1/.installed .venv-mcp2/.installed
	ENVUSERS_OPENENV_PYTHON=$(CURDIR)/.venv-openenv/bin/python \
	ENVUSERS_MCP1_PYTHON=$(CURDIR)/.venv-mcp1/bin/python \
	ENVUSERS_MCP2_PYTHON=$(CURDIR)/.venv-mcp2/bin/python \
	$(BIN)/pytest -n 2 tests/interop

bench: $(INSTALLED) .venv-openenv/.installed
	$(BIN)/python benchmarks/bench.py --openenv-python .venv-openenv/bin/python $(ARGS)

$(RUNNABLE): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(INSTALLED): $(RUNNABLE)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

PACKAGE_openenv = openenv>=0.10,<0.11
PACKAGE_mcp1 = mcp>=1.20,<2
PACKAGE_mcp2 = mcp>=2.4,<3

.venv-%/.installed:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet '$(PACKAGE_$*)'
	touch $@
