"""Any history of runs and operations agrees with the naive model. `make stress` runs many on fresh seeds."""

import pytest

from tests.parts import IS_THOROUGH
from tests.state.machine import MODES, play


@pytest.mark.parametrize("seed", range(3 if IS_THOROUGH else 1))
@pytest.mark.parametrize("mode", MODES)
def test_state_follows_its_table(format, mode, seed):
    play(format, mode, seed * len(MODES) + MODES.index(mode), steps=14 if IS_THOROUGH else 8)
