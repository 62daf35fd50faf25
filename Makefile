# Each target sets up all that it needs in .venv. It takes Python 3.11 or later, and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
ROWS ?= 20000000
export PATH := $(CURDIR)/$(BIN):$(PATH)
KERNELS := $(shell find engine -name '*.pyx' -o -name '*.pxd' -o -name '*.h')

.PHONY: demo test test-checked test-lowest test-packages lint wheel bench bench-quick bench-features sanitize clean

demo: .venv/.demo .venv/.built
	$(BIN)/python examples/flights.py

test: .venv/.test .venv/.built
	$(BIN)/python -m pytest -n auto --dist loadfile

# The same tests on a copy of the tree whose kernels check every index and invariant.
test-checked: .venv/.test
	rm -rf build/checked-tree && mkdir -p build/checked-tree
	tar -c --exclude='*.so' --exclude=__pycache__ engine floodmark tests docs examples benchmarks README.md CHANGELOG.md setup.py pyproject.toml \
		| tar -x -C build/checked-tree
	cd build/checked-tree && FLOODMARK_BUILD=checked ../../$(BIN)/python setup.py -q build_ext --inplace
	cd build/checked-tree && PYTHONPATH=$$PWD ../../$(BIN)/python -m pytest -n auto --dist loadfile

# The same tests on the lowest version of each dependency that pyproject.toml allows.
test-lowest: .venv-lowest/.test .venv/.built
	PATH=$(CURDIR)/.venv-lowest/bin:$$PATH .venv-lowest/bin/python -m pytest -n auto --dist loadfile

test-packages: .venv/.test
	$(BIN)/python -m pytest -m packages

# The source distribution and, from it, a wheel for this machine, in dist/. For other machines, run cibuildwheel.
wheel: .venv/.base
	$(BIN)/pip install -q build
	$(BIN)/python -m build

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/cython-lint $(filter-out %.h,$(KERNELS))
	$(BIN)/mypy

# Polars fixes its number of threads when it is imported, so each number has a process of its own.
bench: .venv/.bench .venv/.built
	$(BIN)/python -m pytest $(patsubst %,benchmarks/test_%.py,speed pipelines joins folders cliffs) --rows $(ROWS) --threads 1
	$(BIN)/python -m pytest $(patsubst %,benchmarks/test_%.py,speed pipelines joins folders) --rows $(ROWS) --threads 2
	$(BIN)/python -m pytest $(patsubst %,benchmarks/test_%.py,push scaling cores memory) --rows $(ROWS)
	$(BIN)/python -m benchmarks.charts

# The main table's 20 ratios, on a log of 2 million rows.
bench-quick: .venv/.bench .venv/.built
	$(BIN)/python -m pytest benchmarks/test_speed.py --rows 2000000 --seconds 2 --threads 1
	$(BIN)/python -m pytest benchmarks/test_speed.py --rows 2000000 --seconds 2 --threads 2

# Tuning, the doctor, checkpoints, spilling, text formats, Kafka, Ray, Nexmark and, where they are installed, Flink and Bytewax.
bench-features: .venv/.bench .venv/.built
	$(BIN)/python -m pytest $(patsubst %,benchmarks/test_%.py,tune doctor checkpoints spill text_formats kafka following ray stream_engines)
	$(BIN)/python -m pytest benchmarks/test_nexmark.py --rows 5000000 --threads 1 --seconds 1
	$(BIN)/python -m benchmarks.tune_chart

sanitize: .venv/.test
	tests/sanitize.sh

clean:
	rm -rf .venv .venv-lowest build dist *.egg-info
	find engine -name '*.so' -delete

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q --group build
	FLOODMARK_BUILD=none $(BIN)/pip install -q --no-build-isolation -e '.[report]'
	touch $@

.venv/.built: .venv/.base setup.py $(KERNELS)
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

.venv-lowest/.test: pyproject.toml tests/lowest.py
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q 'pip>=25.1'
	$(@D)/bin/python tests/lowest.py > $(@D)/lowest.txt
	$(@D)/bin/pip install -q -c $(@D)/lowest.txt --group build --group test
	FLOODMARK_BUILD=none $(@D)/bin/pip install -q -c $(@D)/lowest.txt --no-build-isolation -e '.[report]'
	touch $@

.venv/.demo: .venv/.base
	$(BIN)/pip install -q --group demo
	touch $@

.venv/.test .venv/.lint .venv/.bench: .venv/.%: .venv/.base
	$(BIN)/pip install -q --group $*
	touch $@
