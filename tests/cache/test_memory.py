from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from dagster_lake.storage.cache import memory
from dagster_lake.storage.cache.memory import Memory, Piece
from dagster_lake.storage.parallel import fetched_property


def test_a_file_answers_for_its_ranges_until_its_content_changes():
    kept = Memory()
    kept.keep("file", Piece("old"), b"abcd")
    assert kept.read("file", Piece("old", 1, 3), lambda: b"fetched") == b"bc"
    assert kept.read("file", Piece("new", 1, 3), lambda: b"fetched") == b"fetched"


def test_the_file_that_was_used_longest_ago_makes_room(monkeypatch):
    monkeypatch.setattr(memory, "_KEPT_BYTES", 25_000)
    kept, fetched = Memory(), []
    for name in "abacab":
        kept.read(name, Piece("id"), lambda name=name: fetched.append(name) or bytes(10_000))
    assert fetched == list("abcb")


def test_objects_fetch_their_properties_side_by_side():
    both = Barrier(2, timeout=20)

    class File:
        @fetched_property
        def content(self):
            return both.wait()

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda each: each.content, [File(), File()])) == {0, 1}
