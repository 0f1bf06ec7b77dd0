# Each target installs what it needs into .venv. Kafka, OPA and Java are fetched on first use.
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo install test test-long lint bench

demo: .venv/base
	$(BIN)/gateline demo

install: .venv/http

test: MARKERS := not long
test-long: MARKERS := long
test-long: PROGRAM_OPTIONS := --long
test test-long: .venv/dev
	search_path=$$($(BIN)/python -m tests.programs $(PROGRAM_OPTIONS)) && \
	PATH=$$search_path $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "$(MARKERS)"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m tests.benchmarks.throughput

# A .venv of another Python version is out of date, whatever its timestamps say.
ifeq ($(filter $(PYTHON_VERSION).%,$(shell $(BIN)/python --version 2>/dev/null)),)
.PHONY: $(BIN)/uv
endif

$(BIN)/uv:
	scripts/create-venv $(PYTHON_VERSION)
	$(BIN)/python -m pip install --quiet --only-binary :all: uv

.venv/http: EXTRAS := [http]
.venv/dev: EXTRAS := [dev]
.venv/base .venv/http .venv/dev: pyproject.toml $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --editable '.$(EXTRAS)'
	$(BIN)/python -m compileall -q services
	touch $@
