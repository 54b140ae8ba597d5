PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: bench demo test

demo: .venv/demo.installed
	$(BIN)/secateur demo

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

bench: .venv/bench.installed
	$(BIN)/python benchmarks/versus.py --data "$(DATA)" $(if $(ROWS),--rows $(ROWS)) $(if $(TOOLS),--tools $(TOOLS))

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/%.installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
