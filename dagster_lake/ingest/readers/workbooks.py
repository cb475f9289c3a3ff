"""Write a sheet of an Excel workbook as CSV, so that it is read as any other table that people lay out."""

import csv
import re
import warnings
import zipfile
from datetime import datetime, time
from pathlib import Path
from xml.etree.ElementTree import ParseError

from dagster_lake.ingest import limits
from dagster_lake.ingest.fetching import check_unpacked_size
from dagster_lake.ingest.settings import BadFileError
from dagster_lake.model.schema import listed


def sheet_as_csv(path: Path, sheet: str | None, decimal: str) -> tuple[Path, str]:
    """Then the sheet's name."""
    import openpyxl  # It is slow to import.

    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(sum(each.file_size for each in archive.infolist()), path)
        # It warns of the styles and extensions that it leaves out.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
            sheets = {
                each.title: each for each in openpyxl.load_workbook(file, True, data_only=True).worksheets
            }
            visible = (name for name, each in sheets.items() if each.sheet_state == "visible")
            if (name := sheet or next(visible, "")) not in sheets:
                raise BadFileError(f"it has no sheet {name!r}. Choose `sheet` from {listed(sheets)}.")
            # The size that a sheet declares can be wrong, or count cells that only have a style.
            sheets[name].reset_dimensions()
            width = max((_filled(row) for row in sheets[name].values), default=0)
            if width > limits.COLUMNS:
                raise BadFileError(f"it has {width:,} columns, and may have {limits.COLUMNS:,}. Split it.")
            with (text := path.with_name("sheet")).open("w", encoding="utf-8", newline="") as target:
                rows = sheets[name].iter_rows(max_col=width, values_only=True) if width else ()
                writer = csv.writer(target, lineterminator="\n")
                writer.writerows([_spelled(each, decimal) for each in row] for row in rows)
    except (zipfile.BadZipFile, KeyError, ValueError, ParseError) as error:
        raise BadFileError(
            f"it is no workbook, or has a password ({error}). Save it as a plain .xlsx."
        ) from error
    return text, name


def _filled(row: tuple[object, ...]) -> int:
    return max((number for number, each in enumerate(row, 1) if each is not None), default=0)


def _spelled(value: object, decimal: str) -> object:
    if isinstance(value, float):
        # With a fourth place, 1.234 cannot be taken for a thousand.
        return re.sub(r"\.\d{3}$", r"\g<0>0", str(value)).replace(".", decimal)
    if isinstance(value, datetime) and value.time() == time():  # Excel has no type for a day.
        return value.date()
    return value.replace("\r\n", "\n") if isinstance(value, str) else value
