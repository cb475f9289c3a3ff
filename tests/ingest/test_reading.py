"""A file as people save it gives the rows of a clean one, or an error that says what to do."""

import gzip
import io
import json
import re
import zipfile
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import product
from random import Random

import openpyxl
import polars as pl
import pyarrow as pa
import pytest

from dagster_lake import InputError
from dagster_lake.ingest.batch import Batch
from dagster_lake.ingest.plain_forms import FORMS
from dagster_lake.ingest.settings import ReadSettings
from dagster_lake.ingest.spellings import GUESSED, Reading, setting_of
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.source import table_schema

CLEAN = """order_id,zip,name,amount,day,paid
9007199254740993,01234,Zoë Müller,1234.5,2025-01-31,true
2,90210,"Hopper, Grace; €",19.99,2025-02-03,false
3,00501,Ada,,2025-03-02,
"""
ROWS = pl.DataFrame(
    {
        "order_id": [9007199254740993, 2, 3],
        "zip": ["01234", "90210", "00501"],
        "name": ["Zoë Müller", "Hopper, Grace; €", "Ada"],
        "amount": [1234.5, 19.99, None],
        "day": [date(2025, 1, 31), date(2025, 2, 3), date(2025, 3, 2)],
        "paid": [True, False, None],
    }
)
HEADER, BODY = CLEAN.split("\n", 1)


def dated(spelling):
    return re.sub(r"2025-\d\d-\d\d", lambda found: date.fromisoformat(found[0]).strftime(spelling), CLEAN)


def parquet(rows):
    rows.write_parquet(content := io.BytesIO())
    return content.getvalue()


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


# Excel keeps 15 digits of a number, so a long id is text there.
CELLS = [ROWS.columns, *ROWS.cast({"order_id": pl.String}).rows()]
GERMAN = ROWS.write_csv(separator=";", decimal_comma=True, date_format="%d.%m.%Y")
SAVED = {
    "clean.csv": CLEAN,
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16 big end, no mark.csv": CLEAN.encode("utf-16-be"),
    "excel unicode.txt": ROWS.write_csv(separator="\t", line_terminator="\r\n").encode("utf-16"),
    "windows.CSV": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "no last line end.csv": CLEAN.strip(),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "tabs.tsv": ROWS.write_csv(separator="\t"),
    "bars.csv": ROWS.write_csv(separator="|"),
    "german.csv": GERMAN.replace("1234,5", "1.234,5").encode("cp1252"),
    "french.csv": "sep=;\n" + GERMAN.replace("1234,5", "1\u00a0234,5"),
    "thousands.csv": CLEAN.replace("1234.5", '"1,234.50"'),
    "all quoted.csv": ROWS.write_csv(quote_style="always"),
    "spaced.csv": CLEAN.replace(",", ", ").replace(",  G", ", G"),
    "headings.csv": f" Order ID ,ZIP,Name,AMOUNT,Day ,Paid?\n{BODY}",
    "order.csv": ROWS.select(reversed(ROWS.columns)).write_csv(),
    "empty rows.csv": "\n" + CLEAN.replace("true\n", "true\n\n  \n,,,,,\n") + ",,,,,\n,,\n\n",
    "last separator.csv": CLEAN.replace("\n", ",\n"),
    "last separator in rows.csv": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "title.csv": f"Orders, first quarter\nExported,2025-04-01\n\n{CLEAN}",
    "padded title.csv": f"Orders;;;;;\n;;;;;\n{GERMAN}",
    "missing.csv": CLEAN.replace("Ada,,", "Ada,N/A,").replace("true", "TRUE"),
    "day first.csv": dated("%d/%m/%Y"),
    "month first.csv": dated("%-m/%-d/%Y"),
    "year first.csv": dated("%Y/%m/%d"),
    "month name.csv": dated("%d %b %Y"),
    "month name first.csv": dated('"%B %-d, %Y"'),
    "lines.jsonl": ROWS.write_ndjson(),
    "lines.ndjson.gz": gzip.compress(ROWS.write_ndjson().replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "array.json": ROWS.write_json(),
    "indented.json": json.dumps(json.loads(ROWS.write_json()), indent=2),
    "packed.csv.zst": zstd(CLEAN),
    "from a mac.zip": zipped({"export/a.csv": CLEAN, "__MACOSX/export/._a.csv": "\0"}),
    "in parts.zip": zipped(
        {
            "README.txt": "Ask Ann",
            "1.csv": ROWS[:1].write_csv(),
            "2.jsonl": ROWS[1:].write_ndjson(),
            "logo.png": "",
        }
    ),
    "comments.csv": f"# made by the till, v2\n# for May\n{CLEAN}",
    "sheet.xlsx": workbook(orders=CELLS, notes=[["Ask Ann"]]),
    "titled sheet.xlsx": workbook(orders=[["Orders"], [], *CELLS, []]),
    "typed.parquet": parquet(ROWS.rename(str.upper)),
}


@pytest.fixture
def read(tmp_path):
    def read(files, table=None, may_grow=False, **settings):
        """The rows, or what is wrong with the files."""
        batch = Batch(ReadSettings(**settings), table and table_schema(table), may_grow=may_grow)
        for name, content in (files if isinstance(files, dict) else {"a.csv": files}).items():
            size = (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
            batch.add(Store(tmp_path), name, size)
        rows = batch.rows()
        if batch.bad:
            return " ".join(error.about(path) for path, error in batch.bad.items())
        return pl.concat([pl.DataFrame(rows.schema.empty_table()), *rows.batches]).drop("source_file")

    return read


@pytest.mark.parametrize("table", [None, ROWS.schema], ids=["new", "existing"])
@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(read, name, table):
    rows = read({name: SAVED[name]}, table)
    assert not isinstance(rows, str), rows
    assert sorted(rows.columns) == sorted(ROWS.columns)
    assert rows.select(ROWS.columns).schema == ROWS.schema
    assert rows.select(ROWS.columns).equals(ROWS)


def test_files_of_every_kind_make_one_batch(read):
    assert read(SAVED).equals(pl.concat([ROWS] * len(SAVED)))


@pytest.mark.parametrize(
    "values",
    [
        ["007", "8"],
        ["12345678901234567890123", "1"],
        ["9007199254740993", "0.5"],
        ["0.123456789012345678901"],
        ["+4917612345", "+4930123"],
        ["555 123 456"],
        ["192.168.100.200"],
        ["1.2.10", "3.4.11"],
        ["12E3", "45E1"],
        ["NA", "NA"],
        ["2025-02-30"],
        ["2025-01-01 10:00:00.123456789"],
        ["2025-01-01T10:00:00Z", "2025-01-01T10:00:00"],
    ],
)
def test_what_a_type_would_change_stays_text(read, values):
    assert read("code,n\n" + "".join(f"{each},1\n" for each in values))["code"].to_list() == values


def test_a_zero_that_leads_in_one_file_makes_the_column_text_in_all(read):
    assert read({"a.csv": "zip\n90210\n", "b.csv": "zip\n01234\n"})["zip"].to_list() == ["90210", "01234"]


def test_a_value_far_down_counts(read):
    assert read("zip\n" + "90210\n" * 500 + "01234\n")["zip"][-1] == "01234"
    assert read("day\n" + "01/02/2025\n" * 500 + "13/02/2025\n")["day"][0] == date(2025, 2, 1)


@pytest.mark.parametrize(
    ("text", "setting", "values"),
    [
        ("01/02/2025", "day_first", {True: date(2025, 2, 1), False: date(2025, 1, 2)}),
        ("31/01/25", "day_first", {True: date(2025, 1, 31)}),
        ("1.234", "decimal", {".": 1.234, ",": 1234}),
        ("1,234", "decimal", {",": 1.234, ".": 1234}),
    ],
)
def test_an_ambiguity_names_the_file_the_column_and_the_setting(read, text, setting, values):
    content = f"id;value\n1;\n2;{text}\n"
    assert re.match(f"'a.csv', line 3: column 'value' has '{text}'.*`{setting}`", read(content))
    for way, value in values.items():
        assert read(content, **{setting: way})["value"][1] == value


def test_a_files_other_columns_decide_and_other_files_do_not(read):
    assert read("a;b\n1.234;2,5\n").row(0) == (1234, 2.5)
    assert read("a,b\n1.234,x\n").row(0) == (1.234, "x")
    assert read("a,b\n01/02/2025,01/13/2025\n")["a"][0] == date(2025, 1, 2)
    assert "'b.csv', line 2" in read({"a.csv": "a\n13/02/2025\n", "b.csv": "a\n01/02/2025\n"})


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (pl.Int32, "12.0", 12),
        (pl.Decimal(38, 2), "123456789012345678901234.50", Decimal("123456789012345678901234.5")),
        (pl.Decimal(9, 2), "1.5e1", Decimal(15)),
        (pl.Boolean, "Yes", True),
        (pl.Date, "2025-01-31 00:00:00", date(2025, 1, 31)),
        (pl.Datetime, "1/31/2025 12:05 AM", datetime(2025, 1, 31, 0, 5)),
        (pl.Datetime, "2025-01-31T13:05:06.250000000", datetime(2025, 1, 31, 13, 5, 6, 250000)),
        (pl.Datetime("us", "UTC"), "2025-01-31 13:00-0530", datetime(2025, 1, 31, 18, 30, tzinfo=UTC)),
        (pl.Time, "1:30 pm", time(13, 30)),
        (pl.String, "NULL", "NULL"),
    ],
)
def test_a_declared_type_takes_its_spellings(read, kind, text, value):
    assert read(f"id,v\n1,{text}\n", schema_overrides={"v": kind})["v"].to_list() == [value]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (pl.Int64, "007"),
        (pl.Int64, "1.5"),
        (pl.Int64, "1.500"),
        (pl.Decimal(9, 2), "1.234"),
        (pl.Int64, "1.23457E+15"),
        (pl.Int8, "300"),
        (pl.Float64, "9007199254740993"),
        (pl.Float64, "#DIV/0!"),
        (pl.Float64, "12 kg"),
        (pl.Decimal(9, 2), "0.125"),
        (pl.Decimal(4, 2), "100.5"),
        (pl.Date, "45688"),
        (pl.Date, "2025-01-31 09:00"),
        (pl.Datetime, "2025-01-31T09:00Z"),
        (pl.Datetime, "2025-01-31 25:00"),
        (pl.Datetime("us", "UTC"), "2025-01-31 09:00"),
    ],
)
def test_a_value_that_its_column_would_change_is_an_error_on_its_line(read, kind, text):
    content = f'note,v\n"two\nlines",\n\n,,\n \nx,{text}\n'
    assert f"'a.csv', line 7: column 'v' has '{text}'" in read(content, {"note": pl.String, "v": kind})


def test_a_time_zone_places_times_that_name_none(read):
    assert read("at\n2025-07-01 12:00\n", time_zone="Europe/Paris")["at"][0] == datetime(
        2025, 7, 1, 10, tzinfo=UTC
    )
    twice = read("at\n2025-10-26 02:30\n", {"at": pl.Datetime("us", "UTC")}, time_zone="Europe/Paris")
    assert "not one certain instant" in twice
    assert "line 2" in read("at\n2025-10-26 02:30\n", time_zone="Europe/Paris")


def test_most_files_say_which_columns_a_new_table_has(read):
    files = {
        "a.txt": "hello\nread me\n",
        "b.csv": "Price ($)\n1\n",
        "c.csv": "price $\n2\n",
        "d.csv": "Price €\n3\n",
    }
    assert re.findall(r"'(\w+\.\w+)'", read(files)) == ["a.txt", "d.csv"]
    with pytest.raises(InputError, match="names 'zip', and the columns are 'zip_code'"):
        read("Zip Code\n1\n", schema_overrides={"zip": pl.String})


def test_a_single_column_keeps_its_commas(read):
    assert (
        read("Betrag\n1,50\n", header_line=1).item()
        == read("Betrag\n1,50\n", {"betrag": pl.Float64}).item()
        == 1.5
    )


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.csv", "a,b\nx,1\ny,2\nz,3,4\n", "line 4: the row has 3 cells"),
        ("a.csv", "a,b,c\nx,1,2\ny,2,3\nz,3", "line 4: the row has 2 cells"),
        ("a.csv", 'a,b\n1,"open\n2,x\n', "line 2: a quote is not closed"),
        ("a.csv", 'a,b\n1,"open\n2,"again\n3,x\n', "line 2: a quote is not closed"),
        ("a.csv", "1,x\n2,y\n", "line 1: it is unclear.*`header_line`"),
        ("a.csv", "Name\nSmith, John\nDoe, Jane\n", "line 2: it is unclear"),
        ("a.csv", "Report,Sales\nDate,2025-05-31\n\nid,amt\n1,2\n", "line 1: it is unclear"),
        ("a.csv", "Customers\n\nemail\na@example.com\n", "line 1: it is unclear"),
        ("a.csv", "id,Net amt\n1,2\nid,Net amt\n3,4\n", "line 3: the header comes again"),
        ("a.csv", "name,amt\na,1\nTotal,1\n", "line 3: the last row"),
        ("a.csv", "amount\n1.234\n", "`decimal`"),
        ("a.jsonl", '{"v": {"a": 1}}\n{"v": "x"}\n', "kind"),
        ("a.jsonl", '{"id": 1, "v": {}}\n', "'v' is an empty object"),
        ("a.jsonl", '{"v": {"a": 1, "A": 2}}\n', "one name"),
        ("a.csv", "a,A \nx,y\n", "line 1: 'a' and 'A' are one name"),
        ("a.csv", "a,b,c\nx,y,1\nTotal,,1\n", "line 3: the last row, 'Total'"),
        ("a.csv", "source_file\nx\n", "`file_column`"),
        ("a.csv", "", "it is empty"),
        ("a.csv", "name\nЖилищ\n".encode("cp1251"), "`encoding`"),
        ("a.csv", "name\nZoë Müller\n".encode() + b"\xe9\n", "line 3: .*`encoding`"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "cut short"),
        ("a.parquet", parquet(ROWS)[:-9], "cannot be read as Parquet"),
        ("a.jsonl", '{"a": 1}\n\n{"a": 2\n', "line 3: it is not JSON"),
        ("a.jsonl", '{"a": 01}\n', "line 1: it is not JSON"),
        ("a.json", '[{"a": 1},\n2]\n', "line 2: it is not an object"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "array is not closed"),
        ("a.jsonl", '{"text": "cut \\ud83d"}\n', "line 1: it has half of a character"),
        ("a.jsonl", '{"a": {"b": 18446744073709551615}}\n', "over 63 bits"),
        ("a.csv", "region,amount,share\nNorth,5,45%\nSouth,6,55%\nTotal,11,100%\n", "line 4: .*sum up"),
        ("a.csv", "r,n\nA,5\nB,6\nSubtotal,11\nC,1\n", "line 4: .*sum up"),
        ("a.csv", "r,n,m\nA,5,1\nB,6,2\n,11,3\n", "line 4: .*sum up"),
        ("a.zip", zipped({"a.csv": "a\n1\n", "b.csv": "b\n2\n"}), "in 'b.csv': it adds 'b'"),
        ("a.zip", zipped({"a.csv": "a,b\n1,2\n", "b.csv": 'a,b\n1,"2\n'}), "in 'b.csv', line 2: a quote"),
        ("a.zip", zipped({"a.csv": CLEAN, "b.csv.gz": gzip.compress(CLEAN.encode())}), "packed too"),
        ("a.csv", "r,n\nTotal,30\na,10\nb,20\n", "line 2: .*sum up"),
        ("a.csv", "r,n,m\na,10,1\nb,20,2\nNULL,30,3\n", "line 4: .*sum up"),
        ("a.csv", "r;n\na;10\nb;20\nGesamtergebnis;30\n", "line 4: .*sum up"),
        ("a.zip", zipped({"a.pdf": "%PDF"}), "not named as CSV"),
        ("a.zip", zipped({"a.csv": CLEAN})[:-30], "cut short"),
        ("a.csv.zst", zstd(CLEAN * 99)[:-9], "cut short"),
        ("a.xlsx", CLEAN, "no workbook"),
        ("a.parquet", parquet(ROWS)[:-9], "end is missing"),
        ("a.parquet", parquet(ROWS)[:-200] + bytes(192) + parquet(ROWS)[-8:], "If other programs read it"),
        ("a.jsonl", '{"a": [0.5]}\n{"a": [9007199254740993]}\n', "line 2: .*too long"),
    ],
)
def test_a_bad_file_is_told_with_its_cause_and_line(read, name, content, told):
    assert re.search(f"'{name}'.*{told}", read({name: content}))


def test_settings_decide_what_cannot_be_found_out(read):
    assert read("name\nЖилищ\n".encode("cp1251"), encoding="cp1251").item() == "Жилищ"
    assert read("a,b\n2024:2025\n1:2\n", header_line=2, delimiter=":").to_dicts() == [{"2024": 1, "2025": 2}]


def test_json_keeps_long_numbers_and_strings_and_joins_objects(read):
    files = {
        "a.jsonl": '{"id": 123456789012345678901234, "zip": "90210", "item": {"price": 10}, "tags": []}\n',
        "b.jsonl": '{"ID": 1, "zip": "", "item": {"price": 9.5, "unit": "kg"}, "tags": ["a"], "n": 1}\n',
    }
    assert read(files).rows() == [
        ("123456789012345678901234", "90210", {"price": 10.0, "unit": None}, [], None),
        ("1", "", {"price": 9.5, "unit": "kg"}, ["a"], 1),
    ]


def test_columns_must_be_the_tables_unless_it_may_grow(read):
    table = {"a": pl.Int64, "b": pl.Struct({"x": pl.Float64})}
    assert re.search("adds 'c' and lacks 'b'.*schema_mode", read("a,c\n1,x\n", table))
    assert read("a,c\n1,x\n", table, may_grow=True).rows() == [(1, None, "x")]
    grown = {"a.jsonl": '{"b": {"x": 1, "y": true}}\n'}
    assert "'b.y'" in read(grown, table)
    assert read(grown, table, may_grow=True).rows() == [(None, {"x": 1.0, "y": True})]
    assert "'a' is int64" in read({"a.parquet": parquet(pl.DataFrame({"a": [0.5]}))}, {"a": pl.Int64})


def test_a_sheet_is_chosen_by_name(read):
    files = {"a.xlsx": workbook(notes=[["Ask Ann"]], orders=CELLS)}
    assert read(files, sheet="orders").equals(ROWS)
    assert "'notes', 'orders'" in read(files, sheet="sales")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        *(("cp1252", [word]) for word in ("Zoë", "Müller", "café", "São Paulo", "Ærø", "5 €", "Größe", "à")),
        ("cp1251", ["Москва", "Иван Петров", "Новосибирск"]),
        ("koi8-r", ["Москва", "Иван Петров", "Новосибирск"]),
        ("utf-8", ["Ж"]),
        ("utf-16", ["Жук"]),
    ],
)
def test_short_text_keeps_its_letters(read, encoding, words):
    assert read("\n".join(["name", *words, ""]).encode(encoding))["name"].to_list() == words


@pytest.mark.parametrize("word", ["Жилищ", "Иван", "да", "Москва", "Ёж"])
def test_one_cyrillic_word_is_right_or_asks_for_its_encoding(read, word):
    rows = read(f"id,name\n1,{word}\n".encode("cp1251"))
    assert "`encoding`" in rows if isinstance(rows, str) else rows["name"].item() == word


def test_ordinary_text_is_not_misread(read):
    ids = 'id,rooms,weight\n1,"1,2",1.250\n2,"3,10",2.500\n'
    assert "`decimal`" in read(ids)
    assert read(ids, decimal=".")["rooms", "weight"].rows() == [("1,2", 1.25), ("3,10", 2.5)]
    assert read('id,text\n1,"say \\"hi\\" now"\n')["text"].item() == 'say "hi" now'
    assert read('id,path\n1,"C:\\temp\\"\n')["path"].item() == "C:\\temp\\"
    assert read("firm,staff\nShell,5\nTotal,7\nBP,6\n").height == 3
    assert read("नाम,कीमत\nक,1\n").columns == ["नाम", "कीमत"]
    assert read({"a.jsonl": '{"_id": "x", "id": 1, "orderId": NaN}\n'}).columns == ["_id", "id", "orderid"]
    assert read("day\n01.02.2025\n").item() == date(2025, 2, 1)
    assert "'notes.txt': it has none" in read({"notes.txt": "Drop files here\nAsk Ann\n", "a.csv": CLEAN})


def test_a_declared_type_takes_more_spellings(read):
    types = {"ok": pl.Boolean, "price": pl.Decimal(9, 2), "day": pl.Date}
    rows = read('ok,price,day\nt,"$1,299.50",20250131\nf,-$2.00,20250201\n', schema_overrides=types)
    assert rows.rows() == [
        (True, Decimal("1299.50"), date(2025, 1, 31)),
        (False, Decimal(-2), date(2025, 2, 1)),
    ]
    assert "€3" in read("ok,price,day\nt,$2,\nt,€3,\n", schema_overrides=types)


def test_nested_json_is_kept_as_text_where_that_is_declared(read):
    values = [json.dumps({f"user {number}": [number, 1.50, None, 'é"']}) for number in range(5000)]
    files = {"a.jsonl": "".join(f'{{"id": 1, "by_user": {each}}}\n' for each in values)}
    assert re.search("5,002 different keys.*schema_overrides", read(files))
    assert read(files, schema_overrides={"by_user": pl.String})["by_user"].to_list() == values


def test_limits_are_above_a_long_cell_and_refuse_what_is_beyond_them(read, monkeypatch):
    assert len(read(f'id,text\n1,"{"x" * 200_000}"\n')["text"].item()) == 200_000
    assert "2,001 columns" in read(",".join(f"c{number}" for number in range(2001)) + "\n")
    for name, text in {"a.jsonl": '{"a":' * 33 + "1" + "}" * 33, "a.json": "[" * 100_000}.items():
        assert "nested more than 32" in read({name: text})
    monkeypatch.setattr("dagster_lake.ingest.limits.LINE_BYTES", 1000)
    long = "x" * 3000
    for name, text in {
        "first.csv": f"a,b\n1,{long}\n",
        "late.csv": "a,b\n" + "1,x\n" * 500 + f"1,{long}\n",
        "a.jsonl": f'{{"a": "{long}"}}\n',
        "a.json": f'[{{"a": "{long}"}}]',
    }.items():
        assert "longer than its limit" in read({name: text}), name
    monkeypatch.setattr("dagster_lake.ingest.limits.ALWAYS_UNPACKED_BYTES", 1000)
    text = "a\n" * 2**20
    packed = {
        "a.csv.gz": gzip.compress(text.encode()),
        "a.csv.zst": zstd(text),
        "a.zip": zipped({"a.csv": text}),
    }
    assert read(packed).count("unpacks to more than its limit") == 3


@pytest.mark.parametrize(
    "text",
    [
        '#order,customer\nA-1,"Smith, J"\nA-2,Lee\nA-3,Kim\n',
        "#sku,name\nabc,foo\n123,bar\nx,y\n",
        "#channel,owner\n#general,ann\n#dev,bob\nrandom,cy\n",
        '# of items,name\nfew,"Smith, J"\nmany,Lee\nnone,Kim\n',
        "id,title,year\n1,Alien,1979\n2,Heat,1995\n3,Total Recall,1990\n4,Up,2009\n",
        "coupon,item,qty\nA,x,1\nB,y,1\n,z,2\n",
    ],
)
def test_a_row_that_looks_like_a_comment_or_a_total_is_loaded(read, text):
    assert read(text).shape == pl.read_csv(text.encode()).shape


def test_one_spelling_does_not_change_other_cells(read):
    assert "`header_line`" in read("# made by the till, v2\nid,name\n1,Ann\n")
    assert read({"a.xlsx": workbook(a=[["kg", "n"], [1.234, "1,5"]])}, decimal=",").row(0) == (1.234, 1.5)
    escaped = 'q,path,n\n"say \\"hi\\" \\\\",C:\\temp\\new,\\N\nb,x,5\n'
    assert read(escaped).rows() == [('say "hi" \\', "C:\\temp\\new", None), ("b", "x", 5)]
    words = ["Müller", "çà", "Zoë", "café"]
    assert read("\n".join(["name", *words]).encode("cp1252"))["name"].to_list() == words
    assert read({"a.csv.gz": gzip.compress(CLEAN.encode()) + bytes(9)}).equals(ROWS)


def near(seed, example):
    """Text that differs from the example in a few digits, marks and its length."""
    random, letters = Random(seed), list(example)
    for _ in range(random.randrange(6)):
        at = random.randrange(len(letters))
        if letters[at].isdigit() and random.random() < 0.6:
            letters[at] = random.choice("0012345699")
        else:
            letters[at] += random.choice([*"0123-.,", "0" * 4, "123456", "e-07"])
    return "".join(letters)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.example)
def test_each_value_of_a_plain_form_is_read_as_its_example_is(form):
    examples = [form.example, "2024-02-29T23:59:59.123456+05:30", "1999-12-31", "90071992547.4099", "FALSE"]
    text = pl.Series([near(seed, each) for each in examples for seed in range(3000)])
    text = text.filter(form.has(text))
    assert text.n_unique() > 1
    for dtype, is_guess in product(GUESSED, (True, False)):
        for way in {"decimal": ".,", "day_first": (True, False), None: [None]}[setting_of(dtype)]:
            reading = Reading(dtype, way, is_guess)
            slow = reading._spelled(text)
            assert reading.of(text).equals(slow), reading
            if is_guess or dtype in form.dtypes:
                fits = not reading._spelled(pl.Series([form.example])).has_nulls()
                assert text.filter(slow.is_null() == fits).to_list() == [], reading


def test_a_few_odd_values_among_plain_ones_count(read):
    rows = read("n,x,at\n" + "1,0.5,2025-01-31\n" * 100 + 'NA,1e-7,2025-02-01 10:00\n"1,234,567",2,\n')
    assert rows[-2:].rows() == [(None, 1e-7, datetime(2025, 2, 1, 10)), (1234567, 2.0, None)]
    assert read("a,b\n" + "1,2\n" * 100 + "1,x\n")["b"][0] == "2"


def test_what_has_no_values_changes_no_others(read):
    assert read({"a.csv": "id,n\n1,NA\n", "b.csv": "id,n\n2,10:00\n"}, {"id": int, "n": pl.Time}).rows() == [
        (1, None),
        (2, time(10)),
    ]
    assert read({"a.json": "[]", "b.json": '[{"id": 1}]'}).rows() == [(1,)]
    assert "no columns" in read({"a.jsonl": "{}\n{}\n"}, {"id": int})
    assert read({"a.zip": zipped({"a.csv": "id\n1\n", "_manifest.json": '{"id": 99}'})}).rows() == [(1,)]


def test_a_value_is_not_bent_to_fit_its_neighbours(read):
    assert read({"a.xlsx": workbook(a=[["kg", "price"], [1.234, "1.299,50"]])}).row(0) == (1.234, 1299.5)
    files = {"a.jsonl": '{"o": {"a": true}}', "b.jsonl": '{"o": {"a": 5}}'}
    assert "'a.jsonl': column 'o' has values of different kinds" in read(files)


def test_a_file_of_many_blocks_keeps_its_order_and_tells_a_late_fault(read, monkeypatch):
    monkeypatch.setattr("dagster_lake.ingest.limits.LINE_BYTES", 1000)
    monkeypatch.setattr("dagster_lake.ingest.batch.CHUNK_BYTES", 1000)
    text = "id,note\n" + "".join(f'{number},"a\nb"\n\n' for number in range(1000))
    assert read(text)["id"].to_list() == list(range(1000))
    assert "line 3002: column 'id' has 'x'" in read(f"{text}x,c\n", {"id": int, "note": str})
    assert "line 3002: the row has 3 cells" in read(f"{text}1,2,3\n")
