PYTHON ?= python3.15
# CatBoost has no build for Python 3.15, so the benchmarks' peers have an environment of their own.
PEERS_FROM ?= python3.14
PEER_PYTHON ?= .venv-peers/bin/python
BIN := .venv/bin

.PHONY: install demo test lint bench fuzz constraints

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/ddre ratio --config flights.yaml
	$(BIN)/ddre elbo --config eight_schools.yaml
	$(BIN)/ddre compare --config models.yaml

test: install
	$(BIN)/pytest --numprocesses auto --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv-peers/bin/python: benchmarks/requirements.txt
	$(PEERS_FROM) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<

# TABLES picks some of the tables that benchmarks/run.py lists.
bench: install $(PEER_PYTHON)
	PEER_PYTHON=$(PEER_PYTHON) $(BIN)/python benchmarks/run.py $(TABLES)

FUZZ_SECONDS ?= 600
READERS ?= table config expression
fuzz: install
	for reader in $(READERS); do \
	  end=$$(($$(date +%s) + $(FUZZ_SECONDS))); \
	  while [ $$(date +%s) -lt $$end ]; do \
	    $(BIN)/pytest --quiet tests/test_properties.py tests/expressions/test_expression_properties.py \
	      -k $$reader --hypothesis-profile long || exit; \
	  done; \
	done

constraints: install
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --upgrade --universal --no-header --no-annotate --quiet -o constraints.txt
