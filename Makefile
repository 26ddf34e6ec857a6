PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PACKAGES := schemas projector streams compose cli

.PHONY: demo test test-unit test-oldest test-citus faults faults-citus compiled lint bench

demo: $(INSTALLED)
	$(BIN)/orderlane demo $(ARGS)

# In path order the unit tests run last, and they are short enough that the workers finish together.
test: compiled
	$(BIN)/pytest -q -n 4 --dist loadgroup --no-loadscope-reorder -m "not slow"

test-unit: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m "not slow" tests/unit tests/docs/test_links.py

test-oldest:
	TEST_POSTGRES=15 TEST_KAFKA=3.9.1 $(MAKE) --no-print-directory test

test-citus: compiled
	$(if $(DATABASE),,$(error Set DATABASE to the URL of a Citus coordinator that has worker nodes))
	TEST_DATABASE="$$DATABASE" $(BIN)/pytest -q -n 3 --dist loadfile \
		-m "not slow and not single_server" $(or $(ARGS),tests/citus tests/integration)

faults: compiled
	$(BIN)/pytest -q -n 4 --dist loadfile --no-loadscope-reorder -p tests.faults.campaign $(ARGS)

# The tests kill the cluster's nodes, so they run one at a time.
faults-citus: compiled
	$(if $(DATABASE),,$(error Set DATABASE to the URL of a Citus coordinator whose nodes may be killed))
	$(if $(NODE_CONTROL),,$(error Set NODE_CONTROL to a program that accepts start|kill|pid PORT))
	$(if $(SPARE_NODE),,$(error Set SPARE_NODE to the HOST:PORT of a node that is not in the cluster))
	TEST_DATABASE="$$DATABASE" TEST_NODE_CONTROL="$$NODE_CONTROL" TEST_SPARE_NODE="$$SPARE_NODE" \
		$(BIN)/pytest -q -m slow tests/citus $(ARGS)

# The tests start hundreds of processes, and Python may be set not to keep bytecode by itself.
compiled: $(INSTALLED)
	$(BIN)/python -m compileall -q $(PACKAGES) tests/support

lint: $(INSTALLED) build/types/orderlane
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/types $(BIN)/mypy -p orderlane
	PYTHONPATH=build/types $(BIN)/lint-imports --no-cache

bench: build/bench/installed
	build/bench/bin/python -m benchmarks $(ARGS)

# Like the peers' JVM, Python is a recent and optimised build, whatever this machine has.
build/bench/installed: $(INSTALLED)
	"$$($(BIN)/python -m benchmarks.interpreter)" -m venv build/bench
	build/bench/bin/pip install --quiet --editable ".[dev]"
	touch $@

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The checkers need to see the packages under the name they are installed by.
build/types/orderlane:
	mkdir -p $@
	for package in $(PACKAGES); do ln -s ../../../$$package $@/$$package; done

.PHONY: storm
storm: compiled
	$(BIN)/python -m tests.storm $(ARGS)
