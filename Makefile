PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable
COLAB := $(VENV)/colab
BUNDLE := nbext/tracemodel/services/static

# pip would compile every file that it installs. Python compiles the fifth that the tests import.
unexport PYTHONDONTWRITEBYTECODE

# Stops unless the program in $(1) is there or Debian's packages $(2) can be installed.
define install_with_apt
	command -v apt-get >/dev/null || { echo "Install $(1), put it on PATH, and run make again." >&2; exit 1; }; \
	sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	$$sudo apt-get update -qq; \
	$$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $(2)
endef

.PHONY: help lab test colab lint lint-python lint-widgets collect bench widgets fresh-bundle chromium node

help:
	@echo "make lab      install, then open the quickstart notebook in JupyterLab"
	@echo "make test     install, then run the linters and every test"
	@echo "make colab    install, then run the notebook tests on the versions that Colab has"
	@echo "make lint     install, then run the linters and type checkers"
	@echo "make bench    install, then print the benchmarks (BENCH_FLAGS=--help lists the parts)"
	@echo "make widgets  build the front end into $(BUNDLE)"

# Jupyter refuses root unless told otherwise, and in a container there is often no other user.
lab: $(VENV)/.lab-installed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter lab notebooks/quickstart.ipynb \
		$$([ "$$(id -u)" = 0 ] && echo --allow-root) $(LAB_FLAGS)

# pip, npm and apt run side by side, and then the checks do.
test:
	$(MAKE) --no-print-directory --jobs=3 lint chromium fresh-bundle collect $(VENV)/triton $(COLAB)
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder \
		$(PYTEST_FLAGS)
	$(MAKE) --no-print-directory colab

# The notebook tests and one in a browser, with Colab's versions ahead of the environment's.
# The slowest are left out, to keep it to about a minute.
SLOW_IN_COLAB := sorted or neither_pandas or very_tensor or be_revealed or fifty_times or runs_again \
	or run_all or ipyparallel or progress_of_a_loop or test_freeing or test_stored or test_terminal
colab: $(COLAB) $(VENV)/.dev-installed
	PYTHONPATH=$(abspath $(COLAB)) JUPYTER_PATH=$(abspath $(COLAB))/share/jupyter \
		$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadgroup \
		tests/browser/test_tensors.py::test_materialize_hover_copy_and_download tests/notebook \
		--ignore tests/notebook/test_widget_tokens.py --ignore tests/notebook/test_widget_training.py \
		-k 'not ($(SLOW_IN_COLAB))' -W ignore::DeprecationWarning

lint: lint-python lint-widgets

lint-python: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lint-widgets: widgets/node_modules/.installed
	cd widgets && npm run check

# Compiles the tests and their imports once, or else every worker would.
collect: $(VENV)/.dev-installed
	@$(BIN)/python -m pytest --collect-only -qqq

# The other tracers are installed at their first use, each in $(VENV)/peers.
bench: $(VENV)/.lab-installed
	@$(BIN)/python -m tests.benchmarks $(BENCH_FLAGS)

widgets: widgets/node_modules/.installed
	cd widgets && npm run build

fresh-bundle: widgets/node_modules/.installed
	@before=$$(cksum $(BUNDLE)/*); (cd widgets && npm run build) || exit 1; \
	[ "$$before" = "$$(cksum $(BUNDLE)/*)" ] || \
		{ echo "$(BUNDLE) was stale. It is rebuilt now: commit it." >&2; exit 1; }

# After Node.js, since only one apt-get can run at a time.
chromium: node
	@for name in chromium chromium-browser google-chrome; do command -v $$name >/dev/null && exit 0; done; \
	$(call install_with_apt,Chromium,chromium fonts-dejavu-core)

node:
	@command -v npm >/dev/null && exit 0; $(call install_with_apt,Node.js 20 or newer,nodejs npm)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.lab-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[fast,lab]"
	@touch $@

$(VENV)/.dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	@touch $@ $(VENV)/.lab-installed

# For its interpreter and its compiler. In the environment itself it would change what torch does.
$(VENV)/triton: | $(BIN)/python
	[ "$$(uname)" != Linux ] || $(BIN)/python -m pip install --no-compile --no-deps --target $@ triton==3.6.0

# IPython 7 puts its extensions on the path, and their folder of tests would hide ours.
$(COLAB): tests/colab-pins.txt | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install --no-compile --no-deps --target $@ --requirement $<
	rm -r $@/IPython/extensions/tests

widgets/node_modules/.installed: widgets/package.json widgets/package-lock.json | node
	cd widgets && npm ci --no-audit --no-fund
	@touch $@
