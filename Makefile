PYTHON ?= python3
BIN = .venv/bin
RUNNABLE = .venv/.runnable
INSTALLED = .venv/.installed

.PHONY: run test test-unit lint docs interop scorecard bench

run: $(RUNNABLE)
	$(BIN)/envusers run -u 2000 --max-turns 8 --think-min 1 --think-max 4 --hold

test: $(INSTALLED)
	$(BIN)/pytest -n 4 --dist worksteal --ignore tests/interop

test-unit: $(INSTALLED)
	$(BIN)/pytest -q -rfE -n 2 --without-processes --ignore tests/interop

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python tests/reference.py

# The real servers and clients each get an environment of their own, since their dependencies conflict.
INTEROP = nemo-gym openenv mcp1 mcp2 ors swe-rex

interop:
	$(MAKE) --jobs 3 $(INTEROP:%=.venv-%/.installed) $(INSTALLED)
	ENVUSERS_OPENENV_PYTHON=$(CURDIR)/.venv-openenv/bin/python \
	ENVUSERS_MCP1_PYTHON=$(CURDIR)/.venv-mcp1/bin/python \
	ENVUSERS_MCP2_PYTHON=$(CURDIR)/.venv-mcp2/bin/python \
	ENVUSERS_ORS_PYTHON=$(CURDIR)/.venv-ors/bin/python \
	ENVUSERS_NEMO_GYM_PYTHON=$(CURDIR)/.venv-nemo-gym/bin/python \
	ENVUSERS_SWE_REX_PYTHON=$(CURDIR)/.venv-swe-rex/bin/python \
	$(BIN)/pytest -n 2 tests/interop

scorecard: $(INSTALLED)
	$(BIN)/python -m scorecard $(ARGS)

bench: $(INSTALLED) .venv-openenv/.installed
	$(BIN)/python benchmarks/bench.py --openenv-python .venv-openenv/bin/python $(ARGS)

$(RUNNABLE): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(INSTALLED): $(RUNNABLE)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

PACKAGES_openenv = openenv==0.10.0
PACKAGES_mcp1 = mcp==1.30.0
PACKAGES_mcp2 = mcp==2.4.1
PACKAGES_fastmcp3 = fastmcp==3.4.18
PACKAGES_fastmcp4 = 'fastmcp[tasks]==4.2.8'
PACKAGES_ors = ors-sdk==0.1.0
PACKAGES_openreward = openreward==0.1.167
PACKAGES_games = gymnasium==1.4.0 gem-llm==0.1.0 textarena==0.7.4 skyrl-gym==0.4.0
PACKAGES_verifiers3 = verifiers==0.3.1
PACKAGES_verifiers4 = verifiers==0.4.0
PACKAGES_nemo-gym = nemo-gym==0.7.0
# The client of swe-rex imports aiohttp without declaring it.
PACKAGES_swe-rex = swe-rex==1.4.0 aiohttp

# The tests import a small part of what is installed, so compiling all of it would waste most of the time.
INSTALL_PACKAGES = $(@D)/bin/pip install --quiet --no-compile $(PACKAGES_$(@D:.venv-%=%)) && touch $@

.venv-%/.installed:
	$(PYTHON) -m venv $(@D)
	$(INSTALL_PACKAGES)

.venv-everything/.installed:
	npm install --global --prefix $(@D) --silent --no-audit --ignore-scripts @modelcontextprotocol/server-everything@2026.8.31
	touch $@

# NeMo Gym needs Python 3.13.14 or later. Without one, its tests skip, or fail if ENVUSERS_REQUIRE_TOOLS is set.
.venv-nemo-gym/.installed:
	if python3.13 -c 'import sys; sys.exit(sys.version_info < (3, 13, 14))' 2>/dev/null; then \
	  python3.13 -m venv $(@D) && $(INSTALL_PACKAGES); \
	elif command -v micromamba >/dev/null; then \
	  rm -rf $(@D) && \
	  micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
	    'python>=3.13.14,<3.14.0a0' pip && $(INSTALL_PACKAGES); \
	else \
	  echo 'NeMo Gym was not installed: put python3.13 (3.13.14 or later) or micromamba on PATH.' >&2; \
	  test -z "$$ENVUSERS_REQUIRE_TOOLS"; \
	fi
