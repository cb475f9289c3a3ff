"""Values as people read them."""

import polars as pl


def texts(values: pl.Series) -> list[str | None]:
    """Spelled by Polars, since Python's own types cannot hold every date."""
    if values.dtype == pl.Binary:
        return values.bin.encode("hex").to_list()
    if values.dtype.is_nested():
        with pl.Config(fmt_str_lengths=60, fmt_table_cell_list_len=20):
            return [
                None if is_null else str(values.slice(at, 1)).splitlines()[-2].strip()
                for at, is_null in enumerate(values.is_null())
            ]
    return (
        values.dt.to_string("polars") if values.dtype == pl.Duration else values.cast(pl.String)
    ).to_list()
