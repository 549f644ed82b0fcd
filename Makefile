# Each target first installs what it needs into a virtual environment.

# Prints the path of the first pythonVERSION, of the given versions, that is 3.14 or later. It runs
# outside the clone: a pyenv shim follows .python-version, which names the version for gymnax.
find_python = $(shell cd / && for version in $(1); do for pyenv in "$$PYENV_VERSION" $$version; do \
	PYENV_VERSION=$$pyenv python$$version -c \
	'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null && exit; \
	done; done)

PYTHON ?= $(or $(call find_python,3.15 3 3.14),\
	$(error Python 3.14 or later was not found; pass its path as PYTHON=...))
GYMNAX_VERSION = $(shell cat .python-version)
GYMNAX_PYTHON ?= $(or $(call find_python,$(GYMNAX_VERSION)),\
	$(error gymnax needs Python $(GYMNAX_VERSION); pass its path as GYMNAX_PYTHON=...))
VENV ?= .venv
GYMNAX_VENV ?= $(VENV)-gymnax
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-properties test-gymnax lint

demo: $(VENV)/.installed
	$(BIN)/jaxrl-bmdp solve comb-lock --horizon 100

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow

# Runs each property test on 300 new random examples, in place of the 15 fixed ones of `make test`.
test-properties: $(VENV)/.installed-dev
	$(PYTEST) -m hypothesis --hypothesis-profile thorough

# gymnax has no release for Python 3.15 or jax 0.12, so its tests have their own environment.
test-gymnax: $(GYMNAX_VENV)/.installed-dev
	$(GYMNAX_VENV)/bin/python -c 'import gymnax'
	$(GYMNAX_VENV)/bin/pytest -q -k gymnax

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/bin/pip:
	"$(PYTHON)" -m venv $(VENV)

$(GYMNAX_VENV)/bin/pip:
	"$(GYMNAX_PYTHON)" -m venv $(GYMNAX_VENV)

%/.installed: pyproject.toml | %/bin/pip
	$*/bin/pip install -q --no-compile -e .
	touch $@

%/.installed-dev: pyproject.toml | %/bin/pip
	$*/bin/pip install -q --no-compile -e ".[dev]"
	touch $@
