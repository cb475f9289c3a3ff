"""A view equals the user's function on plain frames, for any query of the grammar and any history."""

from functools import cache

import pytest

from tests.parts import FORMATS, IS_THOROUGH
from tests.views.grammar import BINARY, TIED, UNARY, Query
from tests.views.histories import QUERIES_A_HISTORY, History

STEPS = [*UNARY, *TIED, *BINARY]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    steps = 4 if IS_THOROUGH else 2
    return cache(
        lambda number: History(tmp_path_factory.mktemp("history"), FORMATS[number % 3], number, steps)
    )


@pytest.mark.parametrize("step", STEPS)
def test_each_step_follows_a_history(history, step):
    seed = STEPS.index(step)
    assert history(seed % 3).check(Query(seed, 1, step), seed)["compared"]


@pytest.mark.parametrize("seed", range(100, 160 if IS_THOROUGH else 103))
def test_random_queries_follow_random_histories(history, seed):
    assert history(seed % 6 if IS_THOROUGH else seed % 3).check(Query(seed), seed)["compared"]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(207510923, id="two checks keep their order when an input gains a column"),
        pytest.param(543133483, id="a ratio of durations is the same for one row as for several"),
    ],
)
def test_queries_that_were_rebuilt_for_nothing(tmp_path, seed):
    number = seed // QUERIES_A_HISTORY
    assert History(tmp_path, FORMATS[number % 3], number).check(Query(seed, 1 + seed % 3), seed)["compared"]
