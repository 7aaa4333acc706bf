PYTHON ?= python3
READY := .venv/ready
IN_VENV := . .venv/bin/activate &&

.PHONY: install run ui test test-slow soak lint bench pin

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("mtk needs Python 3.11 or later: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@grep -q DAGSTER_HOME .venv/bin/activate || printf '%s\n' \
		'export DAGSTER_CLI_ASSET_MATERIALIZE_MODULE_NAME=mtk_assets.definitions' \
		'export DAGSTER_HOME="$${VIRTUAL_ENV%/*}/.dagster"' >> .venv/bin/activate
	@touch $@

$(READY): | .dagster/dagster.yaml

.dagster/dagster.yaml:
	@mkdir -p .dagster
	@printf 'telemetry:\n  enabled: false\n' > $@

# The folder's name reaches the shell as a variable, and make expands nothing in it.
run: export FOLDER := $(value MEDIA)
unexport MEDIA
run: $(READY)
	@$(IN_VENV) mtk demo $${FOLDER:+--media "$$FOLDER"} $(if $(filter-out 0,$(STAND_INS)),--stand-ins)

ui: $(READY)
	$(IN_VENV) dagster dev -w workspace.yaml

# A thread for each worker: torch's would fight over the cores.
PYTEST := OMP_NUM_THREADS=1 pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(READY)
	$(IN_VENV) $(PYTEST)

test-slow: $(READY)
	$(IN_VENV) $(PYTEST) -m slow

soak: $(READY)
	$(IN_VENV) SOAK_ROUNDS=50 OMP_NUM_THREADS=1 pytest -q -m slow tests/tables/test_soak.py
	$(IN_VENV) SOAK_STEPS=1000 OMP_NUM_THREADS=1 pytest -q tests/tables/test_state_machine.py

lint: $(READY)
	$(IN_VENV) ruff check . && ruff format --check . && mypy && lint-imports

bench: $(READY)
	$(IN_VENV) for topic in tokenizers mimi codec dataset engine_search engine_cpu scale versions; do python -m benchmarks.$$topic || exit; done

# torch chooses its own GPU libraries, which differ by platform.
pin:
	.venv/bin/pip list --format=freeze --exclude-editable | grep -viE '^(nvidia-|cuda-|triton=|pip=|setuptools=)' > constraints.txt
