PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test integration wheel lint acceptance benchmark requirements

setup: $(VENV)/.ready

$(VENV)/.ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(VENV)/.baseline: $(VENV)/.ready
	$(BIN)/pip install --quiet --editable '.[baseline]'
	# The oracle of the LVIS evaluator. It would pull in a second OpenCV.
	$(BIN)/pip install --quiet --no-deps lvis==0.5.3
	touch $@

demo: setup
	$(BIN)/python main.py --config=configs/dance_quickstart.py --workdir=runs/demo

test: setup
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

integration: setup
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m 'integration and not acceptance' \
		--ignore=tests/test_package.py

# The built wheel in a new environment, and its command.
wheel:
	rm -rf build/wheel
	$(PYTHON) -m venv build/wheel
	build/wheel/bin/pip wheel --quiet --no-deps --wheel-dir=build/wheel .
	build/wheel/bin/pip install --quiet --no-compile -r requirements.txt build/wheel/*.whl
	build/wheel/bin/pytest -m 'not acceptance' tests/test_package.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

acceptance: $(VENV)/.baseline
	$(BIN)/pytest -m acceptance -v -s

benchmark: $(VENV)/.baseline
	$(BIN)/python benchmarks/run.py --json=runs/benchmark.json

# Needs uv.
requirements:
	uv pip compile pyproject.toml --extra test --extra lint --extra cloud --universal \
		--python-version 3.14 --upgrade --fork-strategy fewest --no-annotate \
		--custom-compile-command 'make requirements' --quiet --output-file requirements.txt
