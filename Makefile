PYTHON ?= python3
FORMAT ?= delta
VENV := .venv
BIN := $(VENV)/bin
DEMO_ENV := DAGSTER_HOME="$(CURDIR)/.demo/dagster" LAKE_ROOT="$(CURDIR)/.demo/$(FORMAT)" LAKE_FORMAT=$(FORMAT)

.PHONY: demo ui test test-spark stress soak spark-jars spark-hudi neighbours sail lint bench clean

demo: $(VENV)/.demo .demo/dagster/dagster.yaml
	$(DEMO_ENV) $(BIN)/python -m example_project.demo

ui: $(VENV)/.demo .demo/dagster/dagster.yaml
	$(DEMO_ENV) $(BIN)/dagster dev --host 127.0.0.1 --workspace workspace.yaml

test: $(VENV)/.test
	$(BIN)/pytest -n auto --dist loadgroup $(PYTEST_ARGS)

# These need Java, and on the PATH the programs that .ci/run installs.
test-spark: $(VENV)/.ci sail
	LAKE_TESTS_ALL=1 LAKE_TEST_SPARK=cluster $(BIN)/pytest tests/cluster $(SPARK_ARGS)
	LAKE_TESTS_ALL=1 LAKE_TEST_SPARK=sail PYTHONPATH=$(VENV)/sail $(BIN)/pytest tests/cluster $(SPARK_ARGS)

# The long forms, with the table suite on each store. It needs fake-gcs-server too.
stress: $(VENV)/.ci
	LAKE_TESTS_ALL=1 LAKE_STRESS=1 $(BIN)/pytest --capture=no tests/safety tests/test_example.py
	for store in s3 az gs; do LAKE_TESTS_ALL=1 LAKE_TEST_STORE=$$store $(BIN)/pytest -n auto tests/table || exit; done

lint: $(VENV)/.ci
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

spark-jars: | $(BIN)/python
	mvn --quiet --batch-mode --file tests/spark/pom.xml dependency:copy-dependencies \
		-DincludeScope=runtime -DincludeGroupIds=io.delta,org.apache.iceberg -DoutputDirectory="$(CURDIR)/$(VENV)/jars"

spark-hudi: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --target $(VENV)/spark-hudi pyspark==3.5.10
	mvn --quiet --batch-mode --file tests/spark/pom.xml dependency:copy-dependencies \
		-DincludeGroupIds=org.apache.hudi -DoutputDirectory="$(CURDIR)/$(VENV)/spark-hudi/pyspark/jars"

neighbours: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/neighbours --requirement tests/neighbours.txt

# Sail's client is another release of pyspark, so it has a folder of its own.
sail: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/sail pysail==0.7.2 pyspark-client==4.2.0

bench: $(VENV)/.ci neighbours sail spark-jars
	LAKE_TESTS_ALL=1 $(BIN)/python -m benchmarks $(CASES)

soak: $(VENV)/.test
	$(BIN)/python -m benchmarks.soak

clean:
	rm -rf $(VENV) .demo

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each set of extras.
$(VENV)/.demo $(VENV)/.test $(VENV)/.ci: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

.demo/dagster/dagster.yaml:
	mkdir -p $(@D)
	printf 'telemetry:\n  enabled: false\nnux:\n  enabled: false\n' > $@
