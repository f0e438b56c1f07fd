PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test integration lint acceptance benchmark requirements

setup: $(VENV)/.ready

$(VENV)/.ready: requirements.txt pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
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
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m 'integration and not acceptance'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

acceptance: $(VENV)/.baseline
	$(BIN)/pytest -m acceptance -v -s

benchmark: $(VENV)/.baseline
	$(BIN)/python benchmarks/run.py --json=runs/benchmark.json

# Needs uv. Orbax is held at a release that the ONNX exporter, jax2onnx, accepts.
requirements:
	echo 'orbax-checkpoint<0.11.37' | uv pip compile pyproject.toml --constraints - --extra test \
		--extra lint --extra cloud --extra onnx --universal --python-version 3.11 --fork-strategy fewest --no-annotate \
		--custom-compile-command 'make requirements' --quiet --output-file requirements.txt
