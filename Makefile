PYTHON ?= python3
IN_VENV := . .venv/bin/activate &&
PIP_INSTALL := .venv/bin/pip install --constraint constraints.txt --editable
# Each marks an install: of mtk alone, and of mtk with the tools that test it.
MTK := .venv/has-mtk
DEV := .venv/has-dev

.PHONY: install run ui test test-slow soak lint docs bench pin

install: $(DEV)

$(MTK): pyproject.toml constraints.txt | .venv/ready .dagster/dagster.yaml
	@echo 'Installing mtk into .venv. The first time takes a few minutes, and most of it is torch.'
	$(PIP_INSTALL) .
	@touch $@

$(DEV): pyproject.toml constraints.txt | .venv/ready .dagster/dagster.yaml
	$(PIP_INSTALL) '.[dev]'
	@touch $@ $(MTK)

.venv/ready:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else \
		f"mtk needs Python 3.11 to 3.14, not {sys.version.split()[0]}. Name another: make run PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@.venv/bin/pip install --quiet 'pip>=25.1'  # older ones show no progress while they unpack
	@grep -q DAGSTER_HOME .venv/bin/activate || printf '%s\n' \
		'export DAGSTER_CLI_ASSET_MATERIALIZE_MODULE_NAME=mtk_assets.definitions' \
		'export DAGSTER_HOME="$${VIRTUAL_ENV%/*}/.dagster"' >> .venv/bin/activate
	@touch $@

.dagster/dagster.yaml:
	@mkdir -p .dagster
	@printf 'telemetry:\n  enabled: false\n' > $@

# The folder's name reaches the shell as a variable, and make expands nothing in it.
run: export FOLDER := $(value MEDIA)
unexport MEDIA
run: $(MTK)
	@$(IN_VENV) mtk demo $${FOLDER:+--media "$$FOLDER"} $(if $(filter-out 0,$(STAND_INS)),--stand-ins)

ui: $(MTK)
	$(IN_VENV) dagster dev -w workspace.yaml

# A thread for each worker: torch's would fight over the cores.
PYTEST := OMP_NUM_THREADS=1 pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(DEV)
	$(IN_VENV) $(PYTEST)

test-slow: $(DEV)
	$(IN_VENV) $(PYTEST) -m slow

soak: $(DEV)
	$(IN_VENV) SOAK_ROUNDS=50 OMP_NUM_THREADS=1 pytest -q -m slow tests/tables/test_soak.py
	$(IN_VENV) SOAK_STEPS=1000 OMP_NUM_THREADS=1 pytest -q tests/tables/test_state_machine.py

lint: $(DEV)
	$(IN_VENV) ruff check . && ruff format --check . && mypy && lint-imports

docs: $(DEV)
	$(IN_VENV) python -m docs.generate

bench: $(DEV)
	$(IN_VENV) for topic in models tokenizers mimi clips host segment decoding codec dataset engine_search engine_cpu scale corpora growth definitions; do python -m benchmarks.$$topic || exit; done

# One file for every Python and platform. A pin stays while it fits. torch chooses its own GPU libraries.
pin:
	.venv/bin/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-annotate --no-header \
		--no-python-downloads --quiet --output-file constraints.txt
	sed -i -E '/^(nvidia-|cuda-|triton=|setuptools=)/d' constraints.txt
