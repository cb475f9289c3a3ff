"""The code of the guide to databases and APIs, against real sources."""

import json
import os
import random
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import parse_qs, urlsplit

import pytest
import sqlalchemy

from tests import services
from tests.test_docs import blocks, run

HTTP, POSTGRESQL, DLT, DEBEZIUM = blocks("docs/guides/databases-and-apis.md")


@contextmanager
def serving(reply):
    """`reply` is given the parameter `after`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            [after] = parse_qs(urlsplit(self.path).query).get("after", [0])
            content = reply(int(after))
            self.send_response_only(500 if content is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_paged_api(pipeline, monkeypatch):
    rows, broken = [{"id": id, "owner": None if id < 2 else "ann"} for id in range(5)], []

    def reply(after):
        page = {
            "tickets": rows[after : after + 2],
            "next": min(after + 2, len(rows)),
            "has_more": after + 2 < len(rows),
        }
        return None if after in broken else page

    tickets = run(HTTP)["tickets"]
    with serving(reply) as url:
        monkeypatch.setenv("TICKETS_URL", url)
        assert [pipeline.run(tickets)["tickets"]["rows_inserted"] for _ in range(2)] == [5, 0]
        rows += [{"id": id, "owner": None} for id in range(5, 9)]
        broken.append(7)
        with pytest.raises(OSError, match="500"):
            pipeline.run(tickets)
        broken.clear()
        pipeline.run(tickets)
    assert pipeline.rows("tickets") == [tuple(each.values()) for each in rows]


@pytest.mark.part("catalogs")
def test_a_postgresql_table_with_rows_that_commit_late(pipeline, monkeypatch):
    customers = run(HTTP + POSTGRESQL)["customers"]
    with services.postgresql() as url:
        monkeypatch.setenv("SHOP_DATABASE", url)
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        with engine.connect() as quick, engine.connect() as slow:

            def commit(statement):
                quick.exec_driver_sql(statement)
                quick.commit()

            commit("CREATE TABLE customers (id bigint, name text, updated_at timestamptz DEFAULT now())")
            pipeline.run(customers)
            commit("INSERT INTO customers VALUES (1, 'old', '2020-01-01')")
            pipeline.run(customers, full_refresh="true")
            slow.exec_driver_sql("INSERT INTO customers VALUES (2, 'late')")
            commit("INSERT INTO customers VALUES (3, 'quick')")
            assert pipeline.run(customers)["customers"]["rows_inserted"] == 1
            slow.commit()
            commit("UPDATE customers SET name = 'new', updated_at = now() WHERE id = 1")
            told = pipeline.run(customers)["customers"]
            assert (told["rows_inserted"], told["rows_updated"]) == (1, 1)
            assert pipeline.run(customers)["customers"]["refresh"] == "unchanged"
    assert pipeline.rows("customers", "id", "name") == [(1, "new"), (2, "late"), (3, "quick")]


@pytest.mark.part("neighbours")
def test_a_dlt_resource(pipeline, format):
    rows = [{"id": id, "text": f"c{id}"} for id in range(1, 8)]
    runner = f"import tests.orchestration.harness as h\nh.Pipeline{pipeline.lake.root, format}.run(comments)"
    # Beside the installed packages and not before them, since the neighbours pin an older PyIceberg.
    setup = f"import sys; sys.path.append({str(Path(sys.prefix, 'neighbours'))!r})\n"
    for count in (5, 5, 7):
        with serving(lambda after, count=count: rows[:count][after : after + 2]) as url:
            variables = {"COMMENTS_URL": url, "RUNTIME__DLTHUB_TELEMETRY": "false"}
            subprocess.run(
                [sys.executable, "-c", setup + HTTP + DLT + runner], env=os.environ | variables, check=True
            )
    assert pipeline.rows("comments") == [tuple(each.values()) for each in rows]


def test_debeziums_events_in_any_order(pipeline, tmp_path, monkeypatch):
    def event(op, id, price, file, pos, row=0):
        product, source = (
            {"id": id, "name": f"p{id}", "price": price},
            {"file": f"mysql-bin.00000{file}", "pos": pos, "row": row},
        )
        sides = {"before": product if op in "ud" else None, "after": None if op == "d" else product}
        return json.dumps({**sides, "source": source, "op": op, "ts_ms": 1}) + "\n" + "null\n" * (op == "d")

    snapshot = [event("r", id, 1, 1, 900) for id in (1, 2, 3)]
    later = [
        event("u", 1, 2.5, 1, 950),
        event("u", 1, 3, 2, 4),  # The position starts anew in each file.
        event("u", 1, 4, 2, 4, row=1),
        event("d", 2, 1, 2, 10),
        event("d", 3, 1, 1, 990),
        event("c", 3, 7, 2, 20),
    ]
    monkeypatch.chdir(tmp_path)
    (landing := Path("landing/products")).mkdir(parents=True)
    scope, mixed = run(HTTP + DEBEZIUM), random.Random(0).sample(later * 2 + snapshot, 15)
    for number, lines in enumerate([snapshot, mixed[:4], mixed[4:8], mixed[8:], snapshot, ["null\n"]]):
        (landing / f"{number}.json").write_text("".join(lines))
        pipeline.run(scope["product_events"], scope["products"])
    assert pipeline.rows("products", "id", "price") == [(1, 4.0), (3, 7.0)]
