"""Spark, with Delta's own JARs, takes turns with us on one table."""

import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

from dagster_lake import (
    Changes,
    ConstraintError,
    GapError,
    UnsupportedError,
    create_table,
    lake_asset,
    lake_view,
    open_table,
)
from dagster_lake.formats.delta.write.spark_sql import translate
from tests.checks import assert_rows, tuples, untouched
from tests.interop.frames import fetched
from tests.table.samples import EVERY_TYPE, ODD_TEXTS

pytestmark = [pytest.mark.part("interop"), pytest.mark.xdist_group("spark")]


@pytest.fixture
def format():
    return "delta"


class InSpark:
    def __init__(self, spark, uri):
        self.spark, self.uri = spark, str(uri)

    def sql(self, statement):
        result = self.spark.sql(statement.replace("$t", f"delta.`{self.uri}`"))
        return fetched(result) if statement.startswith(("SELECT", "DESCRIBE")) else None

    def feed(self, first):
        options = {"readChangeFeed": "true", "startingVersion": first}
        return fetched(self.spark.read.format("delta").options(**options).load(self.uri))

    def agrees(self):
        assert_rows(self.sql("SELECT * FROM $t"), open_table(self.uri).scan())


@pytest.fixture
def theirs(spark, tmp_path):
    return InSpark(spark, tmp_path / "table")


def rows(ids, v):
    return pl.DataFrame({"id": ids}).with_columns(part=pl.col("id") % 2, v=pl.lit(v))


def test_turns_on_a_pipelines_tables(spark, pipeline):
    @lake_asset(mode="merge", primary_key="id", sequence_by="v", delete_when="v = 'z'", partition_by="part")
    def silver(source: Changes):
        return source.frame

    @lake_view(incremental="require")
    def gold(silver):
        return silver.group_by("v").len()

    def tick():
        told = pipeline.run(silver, gold)
        assert pipeline.rows("gold") == tuples(pipeline.lake.table("silver").scan().group_by("v").len())
        assert pipeline.rows("silver") == tuples(source.scan().filter(pl.col("v") != "z"))
        return [each["refresh"] for each in told.values()]

    source = pipeline.source("source", rows(range(600), "a"), primary_key="id", partition_by="part")
    source.merge(pl.concat([rows([1, 2, 700], "b"), rows([9], "z")]))
    tick()
    sources, silvers, golds = (
        InSpark(spark, pipeline.lake.table(name).uri) for name in ("source", "silver", "gold")
    )
    sources.agrees()

    before = source.version
    sources.sql(
        "MERGE INTO $t t USING (SELECT * FROM VALUES (2L, 0L, 'c'), (3L, 1L, 'gone'), (800L, 0L, 'c') "
        "r(id, part, v)) s "
        "ON t.id = s.id "
        "WHEN MATCHED AND s.v = 'gone' THEN DELETE WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN "
        "INSERT *"
    )
    sources.sql("OPTIMIZE $t")
    assert tuples(source.changes(before).frame, "_change_type", "id", "v") == [
        ("delete", 3, "a"),
        ("insert", 800, "c"),
        ("update_postimage", 2, "c"),
        ("update_preimage", 2, "b"),
    ]
    assert tick() == ["incremental", "incremental"]
    silvers.agrees()

    # Spark's maintenance, down to its own checkpoint being all that is left of our commits.
    kept = {path for each in (silvers, golds) for path in Path(each.uri, "_lake").rglob("*.*")}
    assert len(kept) >= 3
    for each in (silvers, golds):
        each.sql("ALTER TABLE $t SET TBLPROPERTIES ('delta.checkpointInterval' = '1')")
        each.sql("OPTIMIZE $t")
        each.sql("VACUUM $t RETAIN 0 HOURS")
    assert all(path.exists() for path in kept)
    source.merge(rows([4, 900], "d"))
    assert tick() == ["incremental", "incremental"]
    golds.agrees()

    good = pipeline.lake.table("silver").version
    source.merge(rows([5], "e"))
    tick()
    silvers.sql(f"RESTORE TABLE $t TO VERSION AS OF {good}")
    silvers.agrees()
    with pytest.raises(GapError, match="restored or replaced by another writer"):
        tick()
    pipeline.run(silver, full_refresh="true")
    assert tick() == ["unchanged", "incremental"]

    source.delete("id < 400")
    sources.sql("VACUUM $t RETAIN 0 HOURS")
    with pytest.raises(GapError, match="vacuumed"):
        tick()
    source.expire(timedelta(0), force=True)
    sources.sql("DELETE FROM $t WHERE id = 500")
    sources.agrees()


FEATURES = {
    "mapping, feed, vectors": """PARTITIONED BY (part) TBLPROPERTIES (
        'delta.columnMapping.mode' = 'id', 'delta.enableChangeDataFeed' = 'true', '
        ''delta.enableDeletionVectors' = 'true',
        'delta.enableInCommitTimestamps' = 'true', 'delta.checkpointPolicy' = 'v2',
        'delta.checkpointInterval' = '2')""",
    "clustering, tracking, feed": """CLUSTER BY (v) TBLPROPERTIES (
        'delta.enableRowTracking' = 'true', 'delta.enableChangeDataFeed' = 'true', '
        ''delta.checkpointInterval' = '3',
        'delta.checkpoint.writeStatsAsJson' = 'false', 'delta.checkpoint.writeStatsAsStruct' = 'true')""",
}


@pytest.mark.parametrize("features", FEATURES)
def test_our_writes_keep_the_promises_of_sparks_table(theirs, features):
    theirs.sql(f"CREATE TABLE $t (id BIGINT, part BIGINT, v STRING) USING delta {FEATURES[features]}")
    theirs.sql("INSERT INTO $t SELECT /*+ COALESCE(1) */ id, id % 2, 'a' FROM range(400)")
    table, lineage = (
        open_table(theirs.uri),
        "SELECT id, _metadata.row_id, _metadata.row_commit_version FROM $t",
    )
    start, before = table.version, "tracking" in features and theirs.sql(lineage)

    merged = table.merge(rows([1, 2, 500], "b"), on="id").version
    table.update({"v": "c"}, "id = 3")
    table.delete("id = 4")
    table.overwrite(rows([7], "d"), where="id IN (5, 7)")
    table.append(rows([501], "e"))
    table.compact(purge=True)
    theirs.agrees()

    feed = theirs.feed(start + 1)
    assert_rows(feed, table.changes(start, net=False).frame)
    assert [row[1:] for row in tuples(feed.lazy(), "_commit_version", "_change_type", "id")] == [
        ("insert", 500),
        *(("update_postimage", id) for id in (1, 2)),
        *(("update_preimage", id) for id in (1, 2)),
        *[("update_postimage", 3), ("update_preimage", 3), ("delete", 4)],
        *[("delete", 5), ("delete", 7), ("insert", 7), ("insert", 501)],
    ]
    history = theirs.sql("DESCRIBE HISTORY $t").select("version", "timestamp").rows()
    assert history == [(entry.version, entry.timestamp) for entry in table.history()]
    if "tracking" in features:
        after = theirs.sql(lineage)
        assert after["row_id"].is_unique().all()
        both = before.join(after.remove(id=7), on="id")
        assert both["row_id"].equals(both["row_id_right"])
        changed = both.filter(pl.col("row_commit_version") != pl.col("row_commit_version_right"))
        assert tuples(changed.lazy(), "id", "row_commit_version_right") == [
            (1, merged),
            (2, merged),
            (3, merged + 1),
        ]

    # From here on Spark has only our checkpoint to go by.
    table.expire(timedelta(0), force=True)
    theirs.spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()
    start = table.version
    theirs.sql("UPDATE $t SET v = 'f' WHERE id IN (1, 6)")
    theirs.sql("INSERT INTO $t VALUES (600, 0, 'g')")
    theirs.sql("OPTIMIZE $t")
    table.restore(start)
    theirs.agrees()
    assert_rows(theirs.feed(start + 1), table.changes(start, net=False).frame)
    assert theirs.sql("SELECT id FROM $t WHERE v = 'e'").rows() == [(501,)]
    if "tracking" in features:
        assert theirs.sql("DESCRIBE DETAIL $t")["clusteringColumns"].to_list() == [["v"]]
        assert_rows(theirs.sql(lineage), after)


def test_constraints_and_generated_columns_hold_both_ways(theirs):
    day = {"delta.generationExpression": "CAST(At AS DATE)"}
    fields = [("id", "long", False, {}), ("at", "timestamp", True, {}), ("day", "date", True, day)]
    jvm = theirs.spark._jvm
    schema = {
        "type": "struct",
        "fields": [dict(zip(("name", "type", "nullable", "metadata"), f, strict=True)) for f in fields],
    }
    builder = jvm.io.delta.tables.DeltaTable.create(theirs.spark._jsparkSession).location(theirs.uri)
    builder.addColumns(jvm.org.apache.spark.sql.types.DataType.fromJson(json.dumps(schema))).execute()
    theirs.sql("ALTER TABLE $t ADD CONSTRAINT positive CHECK (`ID` > 0)")
    theirs.sql("ALTER TABLE $t ADD COLUMN code VARCHAR(2)")
    table = open_table(theirs.uri)
    good = pl.DataFrame({"id": [1], "at": datetime(2024, 3, 1, 23, tzinfo=UTC), "code": "ok"})
    for bad in ({"id": 0}, {"id": None}, {"day": date(2024, 3, 2)}, {"code": pl.lit("long")}):
        with untouched(table), pytest.raises(ConstraintError):
            table.append(good.with_columns(**bad))
    table.append(good)
    table.update({"at": pl.col("at") + timedelta(hours=2)}, "id = 1")
    table.add_constraint("small", "id < 10")
    assert theirs.sql("SELECT day FROM $t").item() == date(2024, 3, 2)
    with pytest.raises(Exception, match="CHECK constraint small"):
        theirs.sql("INSERT INTO $t (id) VALUES (10)")

    theirs.sql("ALTER TABLE $t ADD CONSTRAINT hashed CHECK (xxhash64(id) <> 0)")
    with untouched(table), pytest.raises(UnsupportedError, match=r"'checkConstraints'.*xxhash64"):
        table.append(good)


@pytest.mark.smoke
def test_spark_follows_our_schema_changes_and_we_follow_its(theirs):
    first = pl.DataFrame({"n": [1], "old": "x", "items": [[{"a": 1}]]}).cast({"n": pl.Int16})
    table = create_table(theirs.uri, first.schema)
    table.append(first)
    table.set_properties(
        {
            "delta.columnMapping.mode": "name",
            "delta.enableTypeWidening": "true",
            "delta.enableInCommitTimestamps": "true",
        }
    )
    table.drop_column("old")
    table.append(
        pl.DataFrame({"n": [2**20], "old": "y", "items": [[{"a": 2, "b": "z"}]]}).cast({"n": pl.Int32}),
        schema_mode="merge",
    )
    table.rename_column("items.element.a", "my a")
    theirs.agrees()
    theirs.sql("ALTER TABLE $t ALTER COLUMN n TYPE DECIMAL(20, 2)")
    theirs.sql("ALTER TABLE $t RENAME COLUMN old TO new")
    theirs.sql("INSERT INTO $t (n, new) VALUES (0.25, 'w')")
    assert tuples(table.scan(), "n", "new") == [(Decimal("0.25"), "w"), (1, None), (2**20, "y")]
    theirs.agrees()


def test_spark_reads_and_filters_every_type(theirs):
    table = create_table(theirs.uri, EVERY_TYPE.schema, table_properties={"delta.checkpointInterval": "2"})
    for part in EVERY_TYPE.iter_slices(1):
        table.append(part)
    theirs.agrees()
    # Spark skips files by our statistics, so a wrong bound would lose a row of the self-comparison.
    for name in ("int64", "float64", "float32", "string", "decimal", "date", "instant", "local"):
        frame = theirs.spark.read.format("delta").load(theirs.uri)
        texts = [
            row[0] for row in frame.selectExpr(f"CAST({name} AS STRING)").collect() if row[0] is not None
        ]
        literals = [
            f"CAST(decode(X'{text.encode().hex()}', 'UTF-8') AS {dict(frame.dtypes)[name]})" for text in texts
        ]
        assert frame.where(" OR ".join(f"{name} = {each}" for each in literals)).count() == len(texts), name


def test_odd_partition_values_survive_sparks_maintenance(theirs):
    odd = (
        pl.DataFrame({"da#a": [*ODD_TEXTS, None]})
        .with_row_index("id")
        .with_columns(
            at=datetime(2024, 1, 1, 0, 0, 0, 5, tzinfo=UTC), amount=Decimal("1.50"), ratio=float("inf")
        )
    )
    table = create_table(theirs.uri, odd.schema, partition_by=["da#a", "at", "amount", "ratio"])
    table.append(odd)
    theirs.sql("VACUUM $t RETAIN 0 HOURS")
    theirs.agrees()
    theirs.sql("INSERT INTO $t SELECT * FROM $t WHERE length(`da#a`) < 10")
    assert table.compact().files_added == sum(len(text) < 10 for text in ODD_TEXTS)
    table.expire(timedelta(0), force=True)
    theirs.agrees()


EXPRESSIONS = """
n + 1; n * n - 3; n / 2; n % 3; n div 2; -n; abs(n); d * d; d + 1.005; d * n; x * 1.1; f > 0.1; d >= 1.25
round(d, 1); round(x); floor(x); ceil(d); sqrt(abs(n)); isnan(x); x > 1e3; CAST(x / 1e9 > 1 AS INT)
CAST(d AS INT); CAST(d AS DECIMAL(5, 1)); CAST(n AS STRING); n IN (7, -7); n NOT IN (1, NULL)
n BETWEEN 0 AND 7; n NOT BETWEEN 0 AND 7; n <=> NULL; N IS NOT NULL; (n > 0) IS NOT TRUE
n > 0 OR s = "it's"; NOT (n > 0 AND x > 0); coalesce(n, 0); nullif(n, 7); if(n > 0, 'p', s); p.q + 1
CASE WHEN n > 0 THEN 1 WHEN n < 0 THEN 2 END; CASE n WHEN 7 THEN 'a' ELSE 'b' END; upper(s); lower(s)
length(s); trim(s); ltrim(s); rtrim(s); concat(s, '-', n); s || 'x'; concat_ws('-', s, n)
substring(s, 2, 2); substr(s, 2); left(s, 2); right(s, 2); s LIKE '%\\_c%'; s NOT LIKE 'i_.s'
s RLIKE '\\\\w_'; startswith(s, 'it'); endswith(s, 's'); contains(s, '_'); CAST(t AS DATE); to_date(t)
year(t); quarter(t); month(t); day(t); dayofmonth(t); hour(t); minute(t); second(t); size(l)
date_format(t, 'yyyy-MM-dd HH:mm'); date_trunc('WEEK', t); date_trunc('MONTH', t)
trunc(CAST(t AS DATE), 'YEAR'); t > '2024-02-29'; t >= TIMESTAMP '2024-02-29 23:59:58'
CAST(t AS DATE) = DATE '1969-12-31'; t > DATE '2024-02-29'
"""


def test_sql_is_evaluated_as_spark_evaluates_it(spark):
    frame = pl.DataFrame(
        {
            "n": pl.Series([7, -7, 0, None], dtype=pl.Int32),
            "x": [2.5, -1.5, 1234.5, None],
            "f": pl.Series([0.1, 0.0, float("nan"), None], dtype=pl.Float32),
            "d": pl.Series(
                [Decimal("1.25"), Decimal("-2.75"), Decimal("0.05"), None], dtype=pl.Decimal(6, 2)
            ),
            "s": ["it's", " \tÉß_c ", "", None],
            "t": [
                datetime(2024, 2, 29, 23, 59, 58, tzinfo=UTC),
                datetime(1969, 12, 31, 1, tzinfo=UTC),
                None,
                None,
            ],
            "p": [{"q": 1}, {"q": None}, None, None],
            "l": [[1], [], [1, None], None],
        }
    )
    texts = [text.strip() for line in EXPRESSIONS.strip().splitlines() for text in line.split(";")]
    named = [f"{text} AS c{index}" for index, text in enumerate(texts)]
    expected = pl.DataFrame(spark.createDataFrame(frame.to_arrow()).selectExpr(*named).toArrow())
    ours = [
        frame.with_columns(result=translate(text, frame.schema, want.dtype))["result"]
        for text, want in zip(texts, expected, strict=True)
    ]
    assert dict(zip(texts, map(pl.Series.to_list, ours), strict=True)) == dict(
        zip(texts, map(pl.Series.to_list, expected), strict=True)
    )
