"""import-linter checks the imports. This checks what it cannot."""

from collections import Counter
from pathlib import Path

PROJECT = Path(__file__).parent.parent
MOST_FILES = 20


def test_no_folder_holds_too_many_files():
    files = (
        path
        for top in ("dagster_lake", "tests", "docs", "benchmarks", "example_project")
        for path in (PROJECT / top).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    )
    counts = Counter(str(path.parent.relative_to(PROJECT)) for path in files)
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
