"""The examples that start with their imports run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("page", "printed"),
    [("README.md", "EU"), ("docs/tables.md", "update_postimage"), ("docs/partitions.md", "(2, 2)")],
)
def test_the_example_runs(page, printed, tmp_path):
    example = re.search(r"```python\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example)
    assert printed in subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, text=True)
