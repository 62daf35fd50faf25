# Each target sets up all that it needs in .venv. It takes Python 3.11 or later, and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
ROWS ?= 20000000
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Without stored bytecode, every process that a test starts would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE
KERNELS := $(shell find engine -name '*.pyx' -o -name '*.pxd' -o -name '*.h')
PACKAGED := $(shell find engine floodmark -type f ! -name '*.so' ! -name '*.pyc') README.md MANIFEST.in setup.py
INSTALL := $(BIN)/uv pip install -q
PYTEST := -m pytest -n auto --dist worksteal

# `make test` runs every test. The two other runs leave out what their difference cannot break, so a new test file is
# in both unless it is named here. An empty CHECKED_TESTS= or LOWEST_TESTS= on the command line runs everything.
#
# The checked build differs only inside the kernels. It leaves out the tests of the Python around them, which give the
# kernels nothing new: options, commands, finding and following files, tables, topics, sinks, commits, metrics and Ray's processes.
# The fuzzer of a checkpoint's pages stays, as it gives the kernels damaged state.
CHECKED_TESTS ?= $(addprefix --ignore-glob=,'tests/spec/*' 'tests/cli/*' tests/api/test_column_types.py \
	'tests/sources/test_*' 'tests/sources/tables/*' 'tests/sources/kafka/*' 'tests/write/test_[!h]*' 'tests/sinks/*' \
	tests/ray/test_ray.py tests/run/test_spill.py tests/run/test_interleavings.py tests/plan/test_calendar.py \
	tests/lab/tune/test_check.py tests/lab/tune/test_engines.py tests/lab/tune/test_confidence.py tests/lab/test_by_log.py \
	tests/lab/test_metrics.py tests/test_deployment.py tests/test_docs.py tests/test_structure.py tests/test_flights_example.py) \
	-k 'not (test_history.py and not wrong_pages) and not the_model_gives_flinks'
# Another version of a library breaks a call or a type, whatever the order of the rows. So the lowest versions get a
# shorter random search, and leave out the tests that repeat the same calls for other rows, zones, schedules or faults.
LOWEST_TESTS ?= --hypothesis-profile=brief $(addprefix --ignore-glob=,'tests/kernels/*' 'tests/flink/*' \
	tests/run/test_large_logs.py tests/run/test_interleavings.py tests/lab/tune/test_shortcuts.py tests/lab/tune/test_check.py \
	tests/run/test_watermark_per_key.py tests/joins/test_work.py tests/test_structure.py tests/sinks/test_exactly_once.py \
	tests/test_deployment.py tests/sources/kafka/test_watching.py) \
	-k 'not (crowded or any_step_of or every_zone or state_of_many_times or forgetting_keys or worker_is_killed)'
# The tests mostly wait, and each worker starts a broker of its own. `KAFKA_TESTS=--long` adds the run on three brokers and the full soak.
KAFKA_TESTS ?= -n 3 --dist worksteal

.PHONY: demo test test-checked test-lowest test-kafka test-packages lint docs wheel prepare bench bench-quick bench-features bench-kafka sanitize fuzz clean

demo: .venv/.demo .venv/.built
	$(BIN)/python examples/flights.py

test: .venv/.test .venv/.built
	$(BIN)/python $(PYTEST)

# These tests run on a copy of the tree whose kernels check every index and invariant.
test-checked: .venv/.test build/checked-tree/.built
	cd build/checked-tree && rm -rf floodmark tests docs examples benchmarks && find engine -name '*.py' -delete
	$(COPY_TREE)
	cd build/checked-tree && PYTHONPATH=$$PWD ../../$(BIN)/python $(PYTEST) $(CHECKED_TESTS)

# These tests run on the lowest version of each dependency that pyproject.toml allows.
test-lowest: .venv-lowest/.test .venv/.built
	PATH=$(CURDIR)/.venv-lowest/bin:$$PATH .venv-lowest/bin/python $(PYTEST) $(LOWEST_TESTS)

# These tests start Apache Kafka, so they need Java 17 or later, and Maven to fetch it.
test-kafka: .venv/.test .venv/.built
	$(BIN)/python -m pytest -m kafka $(KAFKA_TESTS)

test-packages: .venv/.test dist/.built
	$(BIN)/python -m pytest -m packages tests/test_packages.py

# The source distribution and, from it, a wheel for this machine, in dist/. For other machines, run cibuildwheel.
wheel: dist/.built

# Sets up what every check needs. The tests get the wheel's own kernels, so that a new clone compiles them only once.
prepare: .venv/.test .venv/.lint .venv/.docs .venv-lowest/.test
	$(MAKE) dist/.built build/checked-tree/.built
	rm -rf build/wheel && $(BIN)/python -m zipfile -e dist/*.whl build/wheel
	(cd build/wheel && find engine -name '*.so' | tar -c -T -) | tar -x
	touch .venv/.built

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/cython-lint $(filter-out %.h,$(KERNELS))
	$(BIN)/mypy

# This builds the manual's site in build/site, and fails on a broken link or anchor.
docs: .venv/.docs
	$(BIN)/zensical build --clean --strict

# Polars fixes its number of threads when it is imported, so each number has a process of its own.
bench: .venv/.bench .venv/.built
	$(BIN)/python -m pytest $(patsubst %,benchmarks/test_%.py,speed pipelines joins flows folders keys cliffs) --rows $(ROWS) --threads 1
	$(BIN)/python -m pytest $(patsubst %,benchmarks/test_%.py,speed pipelines joins flows folders keys) --rows $(ROWS) --threads 2
	$(BIN)/python -m pytest $(patsubst %,benchmarks/test_%.py,push scaling cores memory) --rows $(ROWS)
	$(BIN)/python -m benchmarks.charts

# The main table's 20 ratios, on a log of 2 million rows.
bench-quick: .venv/.bench .venv/.built
	$(BIN)/python -m pytest benchmarks/test_speed.py --rows 2000000 --seconds 2 --threads 1
	$(BIN)/python -m pytest benchmarks/test_speed.py --rows 2000000 --seconds 2 --threads 2

# Tuning, the doctor, checkpoints, spilling, text formats, Kafka, sinks, Ray, Nexmark and, where they are installed, Flink and Bytewax.
bench-features: .venv/.bench .venv/.built bench-kafka
	$(BIN)/python -m pytest $(patsubst %,benchmarks/test_%.py,tune doctor checkpoints spill text_formats sinks following ray stream_engines)
	$(BIN)/python -m pytest benchmarks/test_nexmark.py --rows 5000000 --threads 1 --seconds 1
	$(BIN)/python -m benchmarks.tune_chart

bench-kafka: .venv/.bench .venv/.built build/kafka-peers/.installed
	PEERS_PYTHON=build/kafka-peers/bin/python $(BIN)/python -m pytest benchmarks/test_kafka.py --rows $(ROWS)

# These two pin other versions of Kafka's client.
build/kafka-peers/.installed: .venv/.base
	$(BIN)/uv venv -q --clear -p .venv $(@D)
	$(INSTALL) -p $(@D) bytewax quixstreams
	touch $@

sanitize: .venv/.test
	tests/sanitize.sh

# Fuzzes the Parquet kernels under the sanitizers, with coverage guidance. It needs Clang.
FUZZ_SECONDS ?= 3600
fuzz: .venv/.fuzz .venv/.built
	tests/fuzz_parquet.sh $(FUZZ_SECONDS)

clean:
	rm -rf .venv .venv-lowest build dist *.egg-info
	find engine -name '*.so' -delete

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'uv>=0.8'
	$(INSTALL) -p .venv --group build
	FLOODMARK_BUILD=none $(INSTALL) -p .venv --no-build-isolation-package floodmark -e '.[report]'
	touch $@

.venv/.built: .venv/.base setup.py $(KERNELS)
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

COPY_TREE = tar -c --exclude='*.so' --exclude=__pycache__ engine floodmark tests docs examples benchmarks \
	README.md CHANGELOG.md CONTRIBUTING.md setup.py pyproject.toml | tar -x -C build/checked-tree

build/checked-tree/.built: .venv/.base setup.py $(KERNELS)
	rm -rf $(@D) && mkdir -p $(@D)
	$(COPY_TREE)
	cd $(@D) && FLOODMARK_BUILD=checked ../../$(BIN)/python setup.py -q build_ext --inplace
	touch $@

# pip builds the wheel in isolation, just as it does for a user who installs the source distribution.
dist/.built: .venv/.base $(PACKAGED)
	rm -rf dist
	FLOODMARK_BUILD=none $(BIN)/uv build -q --sdist -p .venv
	$(BIN)/pip wheel -q --no-deps --no-cache-dir --wheel-dir dist dist/*.tar.gz
	touch $@

.venv-lowest/.test: .venv/.base tests/lowest.py
	test -x $(@D)/bin/python || $(BIN)/uv venv -q -p .venv $(@D)
	$(BIN)/python tests/lowest.py > $(@D)/lowest.txt
	$(INSTALL) -p $(@D) -c $(@D)/lowest.txt --group build --group test
	FLOODMARK_BUILD=none $(INSTALL) -p $(@D) -c $(@D)/lowest.txt --no-build-isolation-package floodmark -e '.[report]'
	touch $@

.venv/.demo .venv/.test .venv/.lint .venv/.docs .venv/.bench .venv/.fuzz: .venv/.%: .venv/.base
	$(INSTALL) -p .venv --group $*
	touch $@
