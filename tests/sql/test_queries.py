"""A SQL view equals what DuckDB gives for its query, after any history."""

from functools import cache
from pathlib import Path

import polars as pl
import pytest

from tests.parts import FORMATS, IS_THOROUGH
from tests.sql.duck import assert_same, computed, rows_of, with_tables
from tests.sql.grammar import STEPS, SqlQuery
from tests.sql.tpc import Benchmark
from tests.views.histories import History

QUERIES = Path(__file__).with_name("queries.txt").read_text(encoding="utf-8").splitlines()


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    steps = 4 if IS_THOROUGH else 2
    return cache(
        lambda number: History(tmp_path_factory.mktemp("history"), FORMATS[number % 3], number, steps)
    )


@pytest.mark.parametrize("first", range(4))
def test_corners_of_the_dialect(history, first):
    for pair in history(0).frames if IS_THOROUGH else history(0).frames[:1]:
        judge = with_tables(frames := dict(zip("ab", pair, strict=True)))
        for query in QUERIES[first::4]:
            try:
                assert_same(computed(query, frames), rows_of(judge, query))
            except BaseException as error:
                error.add_note(query)
                raise


@pytest.mark.parametrize("step", STEPS)
def test_each_step_follows_a_history(history, step):
    seed = list(STEPS).index(step)
    assert history(seed % 3 * IS_THOROUGH).check(SqlQuery(seed, 1, step), seed, SqlQuery.compare)["compared"]


@pytest.mark.parametrize("seed", range(100, 160 if IS_THOROUGH else 102))
def test_random_queries_follow_random_histories(history, seed):
    assert history(seed % 6 * IS_THOROUGH).check(SqlQuery(seed), seed, SqlQuery.compare)["compared"]


LONG = {
    "a sum": "SELECT " + " + ".join(["k"] * 600) + " FROM a",
    "a quotient": "SELECT " + " / ".join(["(k + 1)"] * 60) + " FROM a",
    "an OR": "SELECT k FROM a WHERE " + " OR ".join(f"k = {at}" for at in range(3, 900)),
    "a list": f"SELECT k FROM a WHERE k IN ({', '.join(map(str, range(3, 9000)))})",
    "a CASE": "SELECT CASE " + " ".join(f"WHEN k = {at} THEN k + {at}" for at in range(200)) + " END FROM a",
    "aliases": "SELECT k AS c0, " + ", ".join(f"c{at} + c{at} AS c{at + 1}" for at in range(12)) + " FROM a",
    "a union": " UNION ALL ".join(f"SELECT k + {at} FROM a" for at in range(200)),
    "a WITH": "WITH c0 AS (FROM a), "
    + ", ".join(f"c{at + 1} AS (SELECT k + 1 AS k FROM c{at} WHERE k > 0)" for at in range(200))
    + " FROM c200",
}


@pytest.mark.part("pipelines")
@pytest.mark.parametrize("name", LONG)
def test_a_long_query_is_no_deeper_than_the_stack(name):
    frames = {"a": pl.DataFrame({"k": [1, 3, 150, None]})}
    assert_same(computed(LONG[name], frames), rows_of(with_tables(frames), LONG[name]))


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    return cache(lambda name: Benchmark(tmp_path_factory.mktemp(name), name, 0.1 if IS_THOROUGH else 0.01))


def _of(name, count, sampled):
    group = pytest.mark.xdist_group(name)
    return [
        pytest.param(name, number, marks=[group, *[pytest.mark.smoke] * (number in sampled)])
        for number in range(1, count + 1)
    ]


@pytest.mark.part("pipelines")
@pytest.mark.parametrize(
    ("name", "number"),
    [*_of("tpch", 22, {2, 13, 16, 20, 21, 22}), *_of("tpcds", 99, {9, 27, 38, 51, 70, 97})],
)
def test_a_tpc_query_is_refreshed_from_changes(benchmark, name, number):
    assert benchmark(name).check(number)["results"]
