PYTHON ?= python3
JOBS ?= 2
DIST ?= dist
BIN := .venv/bin
INSTALL := $(BIN)/pip install -qq --no-compile
TORCH := torch==2.13.0
unexport PYTHONDONTWRITEBYTECODE  # modules are compiled when first used, and that must be kept
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo check test test-long sanity lint style types roles collection

demo: .venv/base.stamp
	$(BIN)/ansible-playbook deploy.yml
	@printf '\n> What is the capital of France?\n'
	@$(BIN)/fdl-deploy generate "What is the capital of France?"
	@printf '\nChat:  $(BIN)/fdl-deploy chat\nStop:  $(BIN)/fdl-deploy down\n'

check: style
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses $(JOBS) -m 'not (hosts or slow or long)' $(ARGS)

test: JOBS = 3  # the third works while the others wait for hosts
test: lint
	$(BIN)/pytest --numprocesses $(JOBS) -m 'not long' $(ARGS)

test-long: .venv/dev.stamp
	$(BIN)/pytest --numprocesses $(JOBS) -m long $(ARGS)

sanity: .venv/dev.stamp
	$(BIN)/pytest tests/sanity $(ARGS)

lint: style
	$(MAKE) --jobs 2 --output-sync types roles

style: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo

types:
	$(BIN)/mypy

roles:
	$(BIN)/ansible-lint --offline -q

# ansible-galaxy keeps the link `plugins` as a link, behind which ansible-test does not look. So build
# again from what it packed, with a real folder.
collection:
	rm -rf '$(DIST)/collection'
	ansible-galaxy collection build --output-path '$(DIST)/collection' >/dev/null
	cd '$(DIST)/collection' && tar -xzf *.tar.gz && rm *.tar.gz *.json plugins && mv flodl_modules plugins
	$(PYTHON) tests/sanity/ignores.py '$(DIST)/collection'
	sed '/^build_ignore:/,$$d' galaxy.yml >'$(DIST)/collection/galaxy.yml'
	ansible-galaxy collection build --force --output-path '$(DIST)' '$(DIST)/collection'

.venv/base.stamp: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@echo "Installing flodl-deploy into .venv"
	@$(INSTALL) -e .
	@touch $@

# A peer in benchmarks/converge. It lies apart, so that neither side's libraries slow the other down.
.venv/pyinfra: | .venv/base.stamp
	$(PYTHON) -m venv $@
	$@/bin/pip install -qq pyinfra==3.10.0

# The CPU build of torch, from wherever it is to be had: PyPI's brings gigabytes of CUDA.
.venv/dev.stamp: .venv/base.stamp
	$(INSTALL) '$(TORCH)+cpu' \
		|| $(INSTALL) '$(TORCH)' --index-url https://download.pytorch.org/whl/cpu \
		|| $(INSTALL) '$(TORCH)'
	$(INSTALL) -e '.[runtime,dev]'
	@touch $@
