"""The files that a removal of orphans is about to delete, which no write may commit.

The removal publishes them and then looks at the table again; a writer looks for them and then commits.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dagster_lake.model.stored import StoredRecord
from dagster_lake.storage.best_effort import LEFT_BEHIND, best_effort
from dagster_lake.storage.store import Store

CONDEMNED_FOLDER = "_lake/condemned"


class _Condemned(StoredRecord):
    paths: Sequence[str]


@contextmanager
def condemning(store: Store, paths: Sequence[str]) -> Iterator[None]:
    path = f"{CONDEMNED_FOLDER}/{uuid.uuid4().hex}.json"
    store.put(path, _Condemned(paths=paths).model_dump_json().encode())
    try:
        yield
    finally:
        with best_effort(LEFT_BEHIND):
            store.delete([path])


def condemned(store: Store) -> set[str]:
    lists = (
        f"{CONDEMNED_FOLDER}/{name}" for name in store.names_if_listable(CONDEMNED_FOLDER) if name[0] != "."
    )
    texts = {path: text for path in lists if (text := store.read_if_any(path)) is not None}
    return {each for path, text in texts.items() for each in _Condemned.parse(text, path).paths}
