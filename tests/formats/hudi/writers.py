import os
from pathlib import Path
from unittest.mock import patch

import pytest

from dagster_lake.formats.hudi.write import publish


def die_before_completing(table, write):
    """Leave what a writer leaves that was killed an hour ago, with its files written."""

    def die(history, timeline, pending, content):
        pending.may_complete = True
        raise KeyboardInterrupt

    with patch.object(publish, "complete_write", die), pytest.raises(KeyboardInterrupt):
        write()
    for heartbeat in Path(table.uri, ".hoodie/.heartbeat").iterdir():
        os.utime(heartbeat, (0, heartbeat.stat().st_mtime - 3600))
