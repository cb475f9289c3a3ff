"""Contenders take turns, each in a process of its own, and their results must be equal."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))


class Clock:
    """Times what is inside it, and notes the process's peak memory there."""

    seconds = peak = None

    def __enter__(self):
        Path("/proc/self/clear_refs").write_text("5")
        self._started = time.perf_counter()

    def __exit__(self, *_):
        self.seconds = time.perf_counter() - self._started
        self.peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@dataclass
class Contender:
    """`function(clock, *arguments)` returns what is to be compared."""

    function: object
    arguments: list
    packages: str | None = None
    """A folder in the virtual environment, for a peer whose dependencies clash with ours."""
    turns: list = field(default_factory=list)

    @property
    def seconds(self):
        return statistics.median(seconds for seconds, _, _ in self.turns)

    @property
    def peak(self):
        return max(peak for _, peak, _ in self.turns)


def contest(name, contenders, *, rounds=ROUNDS, before=lambda label: None, check=None, warm_up=(), same=True):
    """The first contender is the one that the others are compared with. `check` reads what a turn wrote."""
    with ExitStack() as stack:
        workers = {label: stack.enter_context(worker(each.packages)) for label, each in contenders.items()}
        for label in [*warm_up, *list(contenders) * rounds]:
            before(label)
            seconds, peak, result = workers[label](contenders[label].function, *contenders[label].arguments)
            contenders[label].turns.append((seconds, peak, repr(check(result) if check else result)))
    results = {label: {result for _, _, result in each.turns} for label, each in contenders.items()}
    if same and len(set().union(*results.values())) != 1:
        raise SystemExit(f"{name}: the results differ: {results}")
    for label in warm_up:
        del contenders[label].turns[0]
    first = next(iter(contenders.values()))
    for label, each in contenders.items():
        ratio = each.seconds / first.seconds
        print(
            f"{name:38} {label:24} {each.seconds:8.3f} s {ratio:7.2f} times {each.peak / 2**20:6.0f} MiB",
            flush=True,
        )


@contextmanager
def worker(packages=None):
    """A function that has another process call a function, and gives its seconds, peak memory and result."""
    folders = [*([Path(sys.prefix, packages)] if packages else []), Path(__file__).parent.parent]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-m", "benchmarks.contest"]

    def turn(function, *arguments):
        request = [function.__module__, function.__name__, arguments]
        print(json.dumps(request, default=str), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    ) as process:
        yield turn


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Peers print.
    for line in sys.stdin:
        module, function, arguments = json.loads(line)
        result = getattr(import_module(module), function)(clock := Clock(), *arguments)
        print(json.dumps([clock.seconds, clock.peak, result], default=str), file=replies, flush=True)
