"""128-bit hashes of keys. They are stored, so unlike Polars' own they are the same in every release."""

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import column

HASH = ["_lake_hash_high", "_lake_hash_low"]

_SEEDS = (0x243F6A8885A308D3, 0x13198A2E03707344)
_BATCH_ROWS = 64 * 1024


def key_hashes(keys: pl.DataFrame) -> pl.DataFrame:
    parts = [_text(column(name), dtype, name) for name, dtype in keys.schema.items()]
    framed = [pl.format("{}:{}", part.str.len_bytes(), part).fill_null("-") for part in parts]
    texts = keys.select(pl.concat_str(framed)).to_series()
    empty = pl.DataFrame(schema=dict.fromkeys(HASH, pl.UInt64))
    return pl.concat(
        [empty, *(_hash(texts.slice(at, _BATCH_ROWS)) for at in range(0, len(texts), _BATCH_ROWS))]
    )


def _text(value: pl.Expr, dtype: pl.DataType, name: str) -> pl.Expr:
    """A spelling that does not change when the column is widened."""
    if dtype.is_nested():
        raise InputError(f"deletes cannot be remembered by the nested key {name!r}. Use plain key columns.")
    if dtype == pl.Binary:
        return value.bin.encode("hex")
    if dtype.is_temporal():
        return (value.cast(pl.Datetime("us")) if dtype == pl.Date else value).to_physical().cast(pl.String)
    if dtype.is_float():
        number = value.cast(pl.Float64)
        bits = pl.format("f{}", number.reinterpret(dtype=pl.Int64))
        whole = pl.when(number == number.floor()).then(number.cast(pl.Int64, strict=False).cast(pl.String))
        return pl.when(number.is_nan()).then(pl.lit("nan")).otherwise(pl.coalesce(whole, bits))
    if isinstance(dtype, pl.Decimal) and dtype.scale:
        return value.cast(pl.String).str.replace(r"\.?0*$", "")
    return value.cast(pl.String)


def _hash(texts: pl.Series) -> pl.DataFrame:
    """Tabulation hashing: the sum, over a text's bytes, of a random number for each byte at each position."""
    _, offset_buffer, byte_buffer = pa.concat_arrays([texts.to_arrow()]).cast(pa.large_binary()).buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1)
    content = np.frombuffer(byte_buffer, np.uint8, offsets[-1])
    positions = np.arange(len(content)) - np.repeat(offsets[:-1], np.diff(offsets))
    cells = (positions * 256 + content).astype(np.uint64)
    sums = (np.add.reduceat(_mix(cells, seed), offsets[:-1]) for seed in _SEEDS)
    return pl.DataFrame(dict(zip(HASH, sums, strict=True)))


def _mix(cells: npt.NDArray[np.uint64], seed: int) -> npt.NDArray[np.uint64]:
    """SplitMix64."""
    mixed = cells * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))
