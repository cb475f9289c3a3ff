"""Damage one file of a table at a time, and read the table. It runs in a process of its own."""

import faulthandler
import gzip
import io
import json
import random
import resource
import struct
import traceback
import zlib
from collections import Counter
from pathlib import Path

import fastavro

from dagster_lake import LakeError, open_table

SECONDS, MOST_GROWTH_KB = 20, 500_000
ODD = [None, -1, 0, 2**31, 2**63 - 1, 10**30, 1.5, "", "x", "../..", True, [], {}, [[[]]], "9" * 17, "\x00"]


def odd_tree(value, dice):
    """The same tree with one odd value, or one member less. Text that is JSON is entered too."""
    if isinstance(value, str) and value.startswith(("{", "[")) and dice.random() < 0.9:
        return json.dumps(odd_tree(json.loads(value), dice))
    if isinstance(value, dict | list) and value and dice.random() < 0.93:
        copy, key = value.copy(), dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if dice.random() < 0.1:
            del copy[key]
        else:
            copy[key] = odd_tree(value[key], dice)
        return copy
    if isinstance(value, str | bytes) and value and dice.random() < 0.4:
        return odd_bytes(value, dice) if isinstance(value, bytes) else value[:-3] + dice.choice("A/9") * 3
    alike = [each for each in ODD if type(each) is type(value)]
    return dice.choice(alike if alike and dice.random() < 0.6 else ODD)


def odd_bytes(content, dice):
    at = dice.randrange(min(len(content), dice.choice([64, 2**30])))
    fill = dice.choice(
        [dice.randbytes(1), dice.randbytes(4), b"\x7f\xff\xff\xff", b"\xfe" + b"\xff" * 8, bytes(4)]
    )
    return dice.choice(
        [
            content[:at],
            content[:at] + content[at + 1 :],
            *[content[:at] + fill + content[at + len(fill) :]] * 4,
        ]
    )


def damaged(content, dice):
    """Mostly beneath the checksums and the packing, which would otherwise catch nearly all."""
    if dice.random() < 0.3:
        return odd_bytes(content, dice)
    if content.startswith(b"\x1f\x8b"):
        return gzip.compress(damaged(gzip.decompress(content), dice))
    if content.startswith(b"{"):
        lines = odd_tree([json.loads(line) for line in content.splitlines()], dice)
        return "\n".join(map(json.dumps, lines if isinstance(lines, list) else [lines])).encode()
    if content.startswith(b"Obj\x01"):
        reader = fastavro.reader(io.BytesIO(content))
        records = list(reader)
        for _ in range(20):
            try:
                fastavro.writer(written := io.BytesIO(), reader.writer_schema, odd_tree(records, dice))
                return written.getvalue()
            except (TypeError, ValueError, OverflowError, AttributeError, KeyError):
                pass  # The schema does not allow that value.
    if content.startswith((b"\x01", b"PFA1")):
        start = 1 if content[0] == 1 else 4
        [size] = struct.unpack_from(">I", content, start)
        bitmap = odd_bytes(content[start + 4 : start + 4 + size], dice).ljust(size)[:size]
        return (
            content[: start + 4]
            + bitmap
            + struct.pack(">I", zlib.crc32(bitmap))
            + content[start + 8 + size :]
        )
    return odd_bytes(content, dice)


def read_all(uri, since):
    table = open_table(uri)
    table.scan().collect()
    table.scan().filter(id=3).collect()
    table.snapshot().files()
    table.history()
    table.changes(since).frame.collect()
    table.expire(dry_run=True)


def fuzz(uri, since, paths, rounds, info):
    read_all(uri, since)
    outcomes, faults, peak = Counter(), {}, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for seed in range(rounds):
        path = Path(paths[seed % len(paths)])
        whole = path.read_bytes()
        path.write_bytes(damaged(whole, random.Random(seed)))
        Path(info).write_text(f"seed {seed} on {path}")
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            read_all(uri, since)
            outcomes["harmless"] += 1
        except LakeError:
            outcomes["refused"] += 1
        except BaseException:
            faults.setdefault(traceback.format_exc(-3), (seed, path.name))
        faulthandler.cancel_dump_traceback_later()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < MOST_GROWTH_KB, (seed, path)
        path.write_bytes(whole)
    return outcomes, faults
