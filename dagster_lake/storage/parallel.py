"""Run work on threads. Arrow, Polars and storage clients release the interpreter while they work."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property, partial
from itertools import chain, islice
from threading import Event, Thread, get_ident
from typing import Any

import polars as pl

from dagster_lake.model.workers import Item, Result, Workers


class _Threads(Workers):
    is_remote = False

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return list(ordered_map(work, items))

    def splits(self, items: Sequence[Item], size: Callable[[Item], int]) -> list[Sequence[Item]]:
        return [items] if items else []


THREADS = _Threads()


class fetched_property(cached_property[Result]):
    """On Python 3.11 a cached property has one lock for all objects, which would then read in turn."""

    def __init__(self, read: Callable[[Any], Result]) -> None:
        super().__init__(read)
        self.lock = nullcontext()


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], io_concurrency: int | None = None
) -> Iterator[Result]:
    """Like `map`, working a few items ahead and no more, so that memory stays bounded.

    `io_concurrency` is for work that mostly waits for a network, and so gains by more threads than cores.
    A disk has none: there, handing such work to a thread costs more than doing it.
    """
    remaining = iter(items)
    first = list(islice(remaining, 2))
    if len(first) < 2 or io_concurrency == 0:
        yield from map(work, chain(first, remaining))
        return
    workers = max(2, io_concurrency or 0, pl.thread_pool_size())
    # A pool for each call: work that waited for a shared pool from inside that pool would deadlock.
    own_threads: set[int] = set()
    pool = ThreadPoolExecutor(workers, initializer=lambda: own_threads.add(get_ident()))
    running: deque[Future[Result]] = deque()
    try:
        for item in chain(first, remaining):
            running.append(pool.submit(work, item))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        # The garbage collector can close an abandoned generator on one of the pool's own threads.
        pool.shutdown(wait=get_ident() not in own_threads)


def started(work: Callable[[], Result], io_concurrency: int) -> Callable[[], Result]:
    """Begin a read now, and give a call that waits for it. A disk is not read until then, if at all."""
    if not io_concurrency:
        return cache(work)
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future.result


def read_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], io_concurrency: int
) -> Iterator[Result]:
    """Like `map`, for a caller that may stop at any item: it reads ahead only as far as it has come."""
    remaining, running, done = iter(items), deque[Callable[[], Result]](), 0
    while True:
        wanted = max(1, min(done, io_concurrency)) - len(running)
        running += (
            started(partial(work, item), done and io_concurrency) for item in islice(remaining, wanted)
        )
        if not running:
            return
        yield running.popleft()()
        done += 1


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Make the next item on a thread while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(list, islice(items, 1))
        while found := coming.result():
            coming = pool.submit(list, islice(items, 1))
            yield from found


@contextmanager
def repeating(work: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `work` at that interval meanwhile, on a thread."""
    done = Event()

    def repeat() -> None:
        while not done.wait(seconds):
            work()

    thread = Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
