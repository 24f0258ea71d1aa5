# Each target sets up what it needs in .venv. Choose the interpreter with, for example, `make PYTHON=python3.12 demo`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick lint both-ends other-systems applications conformance conversions fuzz

demo: $(VENV)/installed
	$(BIN)/nnkiln run examples/digits_int8.tflite examples/digit.png --labels examples/labels.txt

test: $(VENV)/installed-dev
	$(BIN)/pytest -n auto

quick: $(VENV)/installed-dev
	NNKILN_TEST_OPENCL=off $(BIN)/pytest -n auto -m "not slow"

both-ends: $(VENV)/installed-dev
	$(BIN)/python tools/both_ends.py

other-systems: $(VENV)/installed-dev
	$(BIN)/python tools/other_systems.py

# Other people's packages, for tests/litert/test_applications.py and benchmarks/switching.py. One needs NumPy 1.
applications: $(VENV)/applications/installed

$(VENV)/applications/installed: benchmarks/applications/requirements.txt | $(VENV)/installed-dev
	rm -rf $(@D)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --no-deps --target $(@D) --requirement $<
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --no-deps --target $(@D)/numpy1 numpy==1.26.4
	touch $@

conformance: $(VENV)/installed-dev
	$(BIN)/python tests/nnapi/conformance.py $(if $(CASES),--cases $(CASES))

# The first four go on from their counts in build/fuzz. Delete that folder to start over.
fuzz: $(VENV)/installed-dev
	PYTHONPATH=tests $(BIN)/python -m fuzz graphs 5000
	PYTHONPATH=tests $(BIN)/python -m fuzz nnapi_calls 2000
	PYTHONPATH=tests $(BIN)/python -m fuzz language 2000
	PYTHONPATH=tests $(BIN)/python -m fuzz models 200000
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[fuzz]"
	PYTHONPATH=tests $(BIN)/python -m fuzz.guided build/fuzz -runs=100000 -seed=1 -verbosity=0 -print_final_stats=1

conversions: $(VENV)/installed-dev
	$(BIN)/python tests/transform/stock_litert.py $(if $(CASES),--cases $(CASES))

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip, not python, marks a whole environment: a failed `venv` leaves the interpreter behind.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@ $(VENV)/installed
