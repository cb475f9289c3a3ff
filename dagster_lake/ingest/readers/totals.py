"""Find rows that sum up others, since loading them would double each sum."""

import polars as pl

from dagster_lake.ingest.parsed import LINE
from dagster_lake.ingest.settings import BadFileError
from dagster_lake.ingest.spellings import MISSING
from dagster_lake.model.schema import columns

_WORD = "(grand |sub-? ?|zwischen)?(total[est]?|totaal|sum|summe|gesamt(summe|ergebnis)?|suma|итого|всего)"
_LABEL, _MENTION = rf"(?i)^{_WORD}\s*:?$", rf"(?i)(^|\W){_WORD}(\W|$)"
_AMOUNT = r"^[-+(]?[$€£¥₹]? ?-?\d[\d .,:/'+-]* ?[$€£¥₹%)]?$"
_MOST_CANDIDATES, _MOST_COLUMNS = 200, 30


def check_no_total(rows: pl.DataFrame, *, is_last: bool) -> None:
    """A company may be called Total, so in the middle of a file only arithmetic tells."""
    names = [name for name in rows.columns if name != LINE][:_MOST_COLUMNS]
    if rows.is_empty() or not names[1:]:
        return
    labels = pl.any_horizontal(each.str.contains(_MENTION) for each in columns(names[:3]))
    candidates = rows.select(labels).to_series().arg_true()[:_MOST_CANDIDATES].to_list()
    if is_last and rows[names[0]][-1] in (None, *MISSING) and rows.height - 1 not in candidates:
        candidates.append(rows.height - 1)
    start = 0
    for at in candidates:
        row = rows[at]
        cells = pl.Series(
            [each for each in row.select(columns(names)).row(0) if each not in (None, *MISSING)] or [""]
        )
        label, is_label, is_amount = cells[0], cells.str.contains(_LABEL), cells.str.contains(_AMOUNT)
        if not (is_label.any() or cells.str.contains(_MENTION)[0] or is_amount.all()):
            continue
        is_plain_end = is_last and at == rows.height - 1 and len(cells) > 1 and is_amount[1:].all()
        if (is_label[0] and is_plain_end) or any(
            _sums_up(rows[first:at] if at else rows[1:], row, names) for first in {0, start}
        ):
            which = "last row" if is_last and at == rows.height - 1 else "row"
            raise BadFileError(
                f"the {which}, {label!r}, seems to sum up the others. Remove it.", row[LINE][0]
            )
        start = at + 1


def _sums_up(above: pl.DataFrame, row: pl.DataFrame, names: list[str]) -> bool:
    """Whether most of its numbers are the sums of two or more above them, by either decimal mark."""
    for mark in ".,":
        numbers = [
            pl.when(each.str.contains(_AMOUNT))
            .then(each.str.replace_all(f"[^-0-9{mark}]", "").str.replace(",", "."))
            .cast(pl.Float64, strict=False)
            for each in columns(names)
        ]
        pairs = [
            (own.item(), parts) for own, parts in zip(row.select(numbers), above.select(numbers), strict=True)
        ]
        fits = [
            (parts.fill_null(0) != 0).sum() > 1 and abs(parts.sum() - own) <= 1e-9 * abs(own)
            for own, parts in pairs
            if own
        ]
        if fits and 2 * sum(fits) >= len(fits):
            return True
    return False
