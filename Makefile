PYTHON ?= python3
FORMAT ?= delta
VENV := .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest
DEMO_ENV := DAGSTER_HOME="$(CURDIR)/.demo/dagster" LAKE_ROOT="$(CURDIR)/.demo/$(FORMAT)" LAKE_FORMAT=$(FORMAT)
PYTEST := $(BIN)/pytest -n auto --dist loadgroup

# Outside the checkout, since PostgreSQL runs as another user when we are root.
SERVERS := $(or $(TMPDIR),/tmp)/dagster-lake-servers
SEAWEEDFS := $(SERVERS)/seaweedfs/bin/weed
POSTGRESQL := $(SERVERS)/postgresql/bin/postgres
TRINO := $(SERVERS)/trino/bin/trino-server
AZURITE := $(SERVERS)/azurite/node_modules/.bin/azurite-blob
WITH_SERVERS := PATH="$$PATH:$(dir $(SEAWEEDFS)):$(dir $(POSTGRESQL)):$(dir $(AZURITE)):$(dir $(TRINO))"

# docs/contributing/testing.md says what each part covers and needs.
PLAIN_PARTS := test-formats test-pipelines test-processes test-stores test-catalogs test-interop test-trino test-neighbours test-browser test-typing
PARTS := $(PLAIN_PARTS) test-spark test-install test-oldest
TOOLS := rest-server spark-jars spark-hudi neighbours sail

# Python compiles a module when it is first imported, and not again in each process that a test starts.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo ui test test-all $(PARTS) test-smoke smoke-tools stress soak aging $(TOOLS) lint bench screenshot clean

demo: $(VENV)/.demo .demo/dagster/dagster.yaml
	$(DEMO_ENV) $(BIN)/python -m example_project.demo

ui: $(VENV)/.demo .demo/dagster/dagster.yaml
	$(DEMO_ENV) $(BIN)/dagster dev --host 127.0.0.1 --workspace workspace.yaml

test: $(VENV)/.test
	$(PYTEST) $(PYTEST_ARGS)

# One part at a time, since they share the environment and the cores.
test-all:
	$(MAKE) --jobs 1 --keep-going test $(PARTS)

$(PLAIN_PARTS): test-%:
	$(WITH_SERVERS) LAKE_TEST_PART=$* $(PYTEST) $(PYTEST_ARGS)

test-formats test-processes: $(VENV)/.test
test-pipelines test-browser test-typing: $(VENV)/.ci
test-stores: $(VENV)/.ci $(SEAWEEDFS) $(AZURITE)
test-catalogs: $(VENV)/.ci $(SEAWEEDFS) $(POSTGRESQL) rest-server
test-interop: $(VENV)/.ci rest-server spark-jars spark-hudi
test-trino: $(VENV)/.ci $(TRINO) rest-server
test-neighbours: $(VENV)/.ci neighbours

test-spark: $(VENV)/.ci $(SEAWEEDFS) sail
	$(WITH_SERVERS) LAKE_TEST_PART=spark $(BIN)/pytest $(PYTEST_ARGS)
	LAKE_TEST_PART=spark LAKE_TEST_SPARK=sail PYTHONPATH=$(VENV)/sail $(BIN)/pytest tests/spark $(PYTEST_ARGS)

test-install: | $(BIN)/python
	PYTHON="$(abspath $(BIN))/python" .ci/check-install

# The quick suite, and then the tests of buckets, on the lower bounds in pyproject.toml.
test-oldest: $(VENV)/.oldest $(SEAWEEDFS) $(AZURITE)
	$(OLDEST)/bin/pytest -n auto --dist loadgroup $(PYTEST_ARGS)
	$(WITH_SERVERS) LAKE_TEST_PART=stores $(OLDEST)/bin/pytest tests/safety/test_buckets.py

# A process has one Spark session, so the cluster's test has a run of its own.
test-smoke: smoke-tools
	$(WITH_SERVERS) LAKE_TEST_PART=smoke $(PYTEST) --ignore tests/spark
	$(WITH_SERVERS) LAKE_TEST_PART=smoke $(BIN)/pytest tests/spark

smoke-tools: $(VENV)/.ci $(SEAWEEDFS) spark-jars

# The longest forms, with the table suite on each store. It needs fake-gcs-server on the PATH.
stress: $(VENV)/.ci $(SEAWEEDFS) $(POSTGRESQL) $(AZURITE) rest-server
	$(WITH_SERVERS) LAKE_TEST_PART=all LAKE_STRESS=1 $(BIN)/pytest --capture=no tests/safety tests/test_example.py
	$(BIN)/python -m tests.state.machine 1000
	$(BIN)/python -m tests.views.histories 5000
	for store in s3 az gs; do $(WITH_SERVERS) LAKE_TEST_PART=all LAKE_TEST_STORE=$$store $(PYTEST) tests/table || exit; done

lint: $(VENV)/.ci
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiled first, so that no contestant is timed while Python compiles it. Some packages hold files that do not compile.
bench: $(VENV)/.ci $(SEAWEEDFS) neighbours sail spark-jars
	-$(BIN)/python -m compileall -qq -j 0 $(VENV) dagster_lake
	$(WITH_SERVERS) $(BIN)/python -m benchmarks $(CASES)

soak: $(VENV)/.test
	$(BIN)/python -m benchmarks.soak

aging: $(VENV)/.ci $(SEAWEEDFS)
	$(WITH_SERVERS) $(BIN)/python -m benchmarks.aging
	$(WITH_SERVERS) $(BIN)/python -m benchmarks.aging --no-upkeep

# Retakes the README's picture. It needs chromium on the PATH.
screenshot: $(VENV)/.ci
	$(BIN)/python -m example_project.screenshot

clean:
	rm -rf $(VENV) .demo

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each set of extras.
$(VENV)/.demo $(VENV)/.test $(VENV)/.ci: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable '.[$*]'
	touch $@

$(VENV)/.oldest: pyproject.toml constraints.txt .ci/oldest-pins | $(BIN)/python
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info < (3, 13) else "The oldest releases have wheels only for Python 3.11 and 3.12: set PYTHON.")'
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python .ci/oldest-pins > $(OLDEST)/pins.txt
	$(OLDEST)/bin/pip install --quiet --no-compile --constraint $(OLDEST)/pins.txt --editable '.[test,azure,gcs,s3]' 'aiobotocore[boto3]'
	touch $@

$(TOOLS): %: $(VENV)/.%

$(VENV)/.rest-server: tests/catalogs/pom.xml | $(BIN)/python
	rm -rf $(VENV)/rest-server
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies -DoutputDirectory="$(abspath $(VENV))/rest-server"
	touch $@

$(VENV)/.spark-jars: tests/interop/pom.xml | $(BIN)/python
	rm -rf $(VENV)/jars
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies \
		-DincludeScope=runtime -DincludeGroupIds=io.delta,org.apache.iceberg -DoutputDirectory="$(abspath $(VENV))/jars"
	touch $@

$(VENV)/.spark-hudi: tests/interop/pom.xml Makefile | $(BIN)/python
	$(INSTALL) --upgrade --target $(VENV)/spark-hudi pyspark==3.5.10
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies \
		-DincludeGroupIds=org.apache.hudi -DoutputDirectory="$(abspath $(VENV))/spark-hudi/pyspark/jars"
	touch $@

$(VENV)/.neighbours: tests/neighbours.txt | $(BIN)/python
	$(INSTALL) --upgrade --no-deps --target $(VENV)/neighbours --requirement $<
	touch $@

# Sail's client is another release of pyspark, so it has a folder of its own.
$(VENV)/.sail: Makefile | $(BIN)/python
	$(INSTALL) --upgrade --no-deps --target $(VENV)/sail pysail==0.7.2 pyspark-client==4.2.0
	touch $@

$(SEAWEEDFS):
	micromamba create --quiet --yes --prefix "$(SERVERS)/seaweedfs" --channel conda-forge seaweedfs

$(POSTGRESQL):
	micromamba create --quiet --yes --prefix "$(SERVERS)/postgresql" --channel conda-forge postgresql

# Without the Java that it would bring, since the other tests need one anyway.
$(TRINO):
	micromamba create --quiet --yes --no-deps --prefix "$(SERVERS)/trino" --channel conda-forge trino-server=434

$(AZURITE):
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$(SERVERS)/azurite" azurite@3.35.0

.demo/dagster/dagster.yaml:
	mkdir -p $(@D)
	printf 'telemetry:\n  enabled: false\nnux:\n  enabled: false\n' > $@
