BIN := .venv/bin
INSTALLED := .venv/installed
FLOORS := .venv-floors
NEWEST := .venv-newest
DATA_LAYERS := storage planning mixture media sources encoding index batching run standalone

.PHONY: demo test test-gpu test-quick test-floors test-newest lint

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/draw_shapes.py runs/shapes
	$(BIN)/mm-datamodule fit --config configs/quickstart.yaml

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(addprefix tests/,$(DATA_LAYERS))

# `make test-gpu PYTHON=python` uses that environment as it is, such as a cluster's own torch.
test-gpu: $(if $(PYTHON),,$(INSTALLED))
	$(or $(PYTHON),$(BIN)/python) -m pytest tests/gpu -rfEs --tb=short --show-capture=no --durations=5

# boto3 is the version that suits the floor of s3fs, which pip would take many minutes to find.
test-floors:
	test -x $(FLOORS)/bin/pip || python3 -m venv $(FLOORS)
	$(FLOORS)/bin/python .ci/floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --quiet --constraint $(FLOORS)/floors.txt --editable ".[test]" boto3==1.41.5
	$(FLOORS)/bin/pytest --numprocesses 2 --dist loadfile

test-newest:
	test -x $(NEWEST)/bin/pip || python3 -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[dev]"
	$(NEWEST)/bin/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
