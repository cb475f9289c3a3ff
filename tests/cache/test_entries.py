"""An entry gives the values that went in, or says that it is damaged."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest

from dagster_lake.storage.cache.columns import can_be_encoded, column_arrays, values_at
from dagster_lake.storage.cache.entry import DamagedEntryError, decoded, encoded
from dagster_lake.storage.cache.folder import Cache
from tests.table.samples import EDGES, EVERY_TYPE

KIB = [np.zeros(1000, np.int8)]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", EDGES)
def test_a_column_comes_back_to_the_bit(name):
    column = pa.chunked_array([EVERY_TYPE[name].to_arrow()[start:] for start in (2, 0, 7, 1)] * 9)
    assert can_be_encoded(column.type)
    arrays = decoded(b"".join(encoded(column_arrays(column), 1)), 1)
    for positions in (np.arange(len(column)), np.array([0, 5, 6, 100]), np.array([3])):
        actual, expected = values_at(arrays, column.type, positions), column.take(positions)
        assert list(map(repr, actual)) == list(map(repr, expected))


def test_no_damage_gives_other_values():
    texts, keys = (
        pa.chunked_array([["", None, "some text" * 9, "é"] * 8], pa.large_string()),
        np.arange(0, 200, 2),
    )
    content, positions, noticed = b"".join(encoded([*column_arrays(texts), keys], 1)), np.array([2, 19]), 0
    damaged = [content[:at] + bytes([content[at] ^ 0x41]) + content[at + 1 :] for at in range(len(content))]
    for each in (
        *damaged,
        *(content[:at] for at in range(0, len(content), 17)),
        bytes(len(content)),
        content * 2,
    ):
        noticed += 1
        with suppress(DamagedEntryError):
            *column, order = decoded(each, 1)
            assert values_at(column, texts.type, positions) == texts.take(positions).chunk(0)
            assert order.places_of(np.array([0, 7, 100, 300])).tolist() == [0, 50]
            noticed -= 1
    assert 0 < noticed < len(damaged)  # It looks only at what it uses.
    with pytest.raises(DamagedEntryError):
        decoded(content, 2)


def test_what_went_unused_for_longest_makes_room_and_other_files_stay(tmp_path):
    (mine := tmp_path / "notes.txt").write_text("x" * 50_000)
    for name in "abcd":
        Cache(str(tmp_path), 5_000).put("file", name, KIB)
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() - 3600,) * 2)
    cache = Cache(str(tmp_path), 5_000)
    assert cache.get("file", "a")
    for name in "efghij":
        cache.put("file", name, KIB)
    assert [name for name in "abcdefghij" if cache.get("file", name)] == ["a", "e", "f", "g"]
    assert size_of(tmp_path) - len(mine.read_text()) <= 5_000
    Cache(str(tmp_path), 2_000).put("file", "k", KIB)
    assert size_of(tmp_path) - len(mine.read_text()) <= 2_000


_WRITER = """
import random, sys
import numpy as np
from dagster_lake.storage.cache import folder
folder._RECENT_SECONDS, cache = 0, folder.Cache(sys.argv[1], 2**22)
for turn in range(10**9):
    number = random.randrange(40)
    values = np.arange(50_000) * number
    found = cache.get("file", str(number))
    assert not found or (found[0].whole() == values).all()
    cache.put("file", str(number), [values])
    if turn == 200:
        print(flush=True)
"""


@pytest.mark.part("processes")
def test_processes_share_it_and_can_be_killed(tmp_path):
    writers = [
        subprocess.Popen([sys.executable, "-c", _WRITER, tmp_path], stdout=subprocess.PIPE) for _ in range(3)
    ]
    lines = [each.stdout.readline() for each in writers]
    for each in writers:
        each.kill()
        each.communicate()
    assert (lines, [each.returncode for each in writers]) == ([b"\n"] * 3, [-9] * 3)
    cache = Cache(str(tmp_path), 2**22)
    cache.put("file", "last", KIB)
    assert size_of(tmp_path) <= 2**22
    found = {number: each for number in range(40) if (each := cache.get("file", str(number)))}
    assert found
    assert all((each[0].whole() == np.arange(50_000) * number).all() for number, each in found.items())
