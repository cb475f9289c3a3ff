"""Random SQL. Each step has the columns k, g, n, x and t, so that any can follow any other.

Every order is by all columns in the end, so no tie leaves a result open.
`python -m tests.sql.grammar 2000` tries that many fresh queries. A second number is the first seed.
"""

import random
import sys

import duckdb

from tests.sql.duck import assert_same, query_of, rows_of, with_tables
from tests.views.histories import main


class Writer:
    def __init__(self, seed):
        self._chance, self._aliases, self.definitions = random.Random(seed), 0, []

    def pick(self, *choices):
        """A choice that is a function is called, so that only what is used gets written."""
        choice = self._chance.choice(choices)
        return choice() if callable(choice) else choice

    def alias(self):
        self._aliases += 1
        return f"r{self._aliases}"

    def source(self, depth):
        """Its text in FROM, and its alias."""
        alias = self.alias()
        if depth <= 0:
            table = self.pick("a", "a", "b", "B", *(name for name, _ in self.definitions))
        elif self._chance.random() < 0.3:
            query = self.query(depth)
            self.definitions.append((table := f"{alias}_with", query))
        else:
            table = f"({self.query(depth)})"
        return f"{table} {alias}", alias

    def query(self, depth, step=None):
        return STEPS[step or self.pick(*STEPS)](self, lambda: self.source(depth - self.pick(1, 1, 2)))

    def whole(self, r):
        return self.pick(
            *(f"{r}.n", f"{r}.k", f"{r}.n", f"{r}.k % 2", f"{r}.n // 2", f"{r}.n - {r}.k", f"length({r}.g)"),
            *(f"coalesce({r}.k, 0)", f"day({r}.t)", f"CASE WHEN {r}.g = 'a' THEN {r}.n END", f"{r}.n::INT"),
        )

    def number(self, r):
        return self.pick(
            *(self.whole(r), self.whole(r), f"{r}.x", f"{r}.n / 4", f"{r}.n * 0.25", f"{r}.x * {r}.k"),
            f"{r}.n::DECIMAL(12, 2) + 0.05",
        )

    def key(self, r):
        return self.pick(
            *(f"{r}.k", f"{r}.g", f"{r}.k", f"{r}.g", f"{r}.k % 2", f"{r}.n > 0", f"{r}.t::DATE"),
            *(f"date_trunc('month', {r}.t)", f"upper({r}.g)", f"{r}.x"),
        )

    def test(self, r):
        return self.pick(
            *(f"{r}.n > 0", f"{r}.g = 'a'", f"{r}.g IN ('b', 'c')", f"({r}.x < 1 OR {r}.k IS NULL)"),
            *(f"{r}.t >= DATE '2025-01-31'", f"{r}.k <> {r}.n", f"{r}.n NOT BETWEEN 1 AND 2", f"{r}.k < 2.5"),
        )

    def link(self, one, other):
        """A condition between two tables."""
        equal = self.pick(
            *(f"{one}.k = {other}.k", f"{other}.g = {one}.g", f"{one}.k = {other}.k AND {one}.g = {other}.g"),
            *(f"{one}.k IS NOT DISTINCT FROM {other}.k", f"{self.whole(one)} = {self.whole(other)}"),
            *(f"{one}.t::DATE = {other}.t::DATE", f"{one}.x = {other}.n"),
        )
        unequal = self.pick(f"{one}.n < {other}.n", f"{one}.t >= {other}.t", f"{one}.k <> {other}.k")
        return self.pick(
            *(equal, equal, equal, f"{equal} AND {unequal}", unequal, f"({equal} OR {unequal})"),
            *(f"{equal} AND {self.test(one)}", f"{equal} AND {self.test(other)}"),
            f"({equal} AND {self.test(one)} OR {equal} AND {self.test(other)})",
        )

    def order(self, r):
        first = f"{self.pick(self.whole(r), f'{r}.t', f'{r}.t', f'{r}.g')}{self.direction()}"
        return ", ".join([first, *(f"{r}.{each}" for each in "kgnxt")])

    def direction(self):
        return self.pick("", "", "", " DESC", " NULLS FIRST", " DESC NULLS FIRST")

    def aggregate(self, r, *, has_keys=True, is_window=False):
        number, whole, order = self.number(r), self.whole(r), self.order(r)
        running = [f"{name}({number})" for name in ("sum", "avg", "min", "max", "count")]
        running += [f"{name}(if(isfinite({number}), {number}, 0))" for name in ("stddev", "var_pop")]
        running += ["count(*)", f"count(DISTINCT {self.key(r)})", f"count_if({self.test(r)})"]
        running += [f"bool_or({self.test(r)})", f"bool_and({self.test(r)})", f"arg_max({whole}, {whole})"]
        if not is_window:
            running += [f"{name}({number} ORDER BY {order})" for name in ("first", "last", "any_value")]
            running += [f"count(DISTINCT ({r}.k, {r}.g))"]
        of_all_rows = [f"median({number})", f"sum(DISTINCT {whole})", f"quantile_disc({whole}, 0.3)"]
        of_all_rows += [f"quantile_cont({number}, 0.9)", f"covar_pop({number}, {whole})"]
        call = self.pick(*running, *running, *of_all_rows * has_keys)
        return call + self.pick("", "", f" FILTER (WHERE {self.test(r)})")

    def window(self, r):
        keys = self.pick(
            "", f"PARTITION BY {self.key(r)}", f"PARTITION BY {r}.k", f"PARTITION BY {r}.k, {r}.g"
        )
        total, tied = f"{keys} ORDER BY {self.order(r)}", f"{keys} ORDER BY {self.whole(r)}{self.direction()}"
        ends = [
            "UNBOUNDED PRECEDING",
            "2 PRECEDING",
            "1 PRECEDING",
            "CURRENT ROW",
            "1 FOLLOWING",
            "UNBOUNDED FOLLOWING",
        ]
        low = self._chance.randrange(5)
        frame = self.pick(f"BETWEEN {ends[low]} AND {self.pick(*ends[max(low, 1) :])}", ends[0], ends[1])
        by_time = f"{keys} ORDER BY {r}.t{self.direction()} RANGE INTERVAL 30 HOUR PRECEDING"
        value, nulls = self.number(r), self.pick("", " IGNORE NULLS")
        aggregate = self.aggregate(r, is_window=True)
        return self.pick(
            *(f"{aggregate} OVER ({each})" for each in (keys, tied, by_time, f"{keys} ORDER BY {r}.t")),
            *(
                f"{aggregate} OVER ({each} {frame})"
                for each in (f"{total} ROWS", f"{total} ROWS", f"{tied} RANGE")
            ),
            f"{self.pick('rank', 'dense_rank', 'percent_rank', 'cume_dist')}() OVER ({tied})",
            f"{self.pick('row_number()', 'ntile(3)')} OVER ({total})",
            f"{self.pick('lag', 'lead')}({value}{self.pick('', ', 2', ', 1, 0', f', 2, {r}.k')}{nulls}) "
            f"OVER ({total})",
            f"{self.pick('first_value', 'last_value')}({value}{nulls}) "
            f"OVER ({total} {self.pick('', f'ROWS {frame}')})",
            f"nth_value({value}, 2{nulls}) OVER ({total} ROWS {frame})",
        )

    def inner(self, source, outer, depth=1):
        """The FROM and WHERE of a subquery, and its alias."""
        table, r = source()
        tests = self.pick([], [self.test(r)], [self.link(outer, r)], [self.link(outer, r)])
        if depth and self._chance.random() < 0.2:
            tests = [*tests, self.subquery_test(source, self.pick(r, r, outer), depth - 1)]
        return f"FROM {table}{' WHERE ' * bool(tests)}{' AND '.join(tests)}", r

    def subquery_value(self, source, outer, depth=1):
        rows, r = self.inner(source, outer, depth)
        return self.pick(
            f"(SELECT {exact(self.aggregate(r, has_keys=False))} {rows})",
            f"(SELECT count(*) + {outer}.k {rows})",
            f"(SELECT {self.whole(r)} {rows} ORDER BY {self.order(r)} LIMIT 1{self.pick('', ' OFFSET 1')})",
            f"(SELECT max({r}.n) {rows} HAVING count(*) <> 2)",
        )

    def subquery_test(self, source, outer, depth=1):
        if self._chance.random() < 0.25:
            return (
                f"{self.whole(outer)} {self.pick('<', '=', '>=')} {self.subquery_value(source, outer, depth)}"
            )
        rows, r = self.inner(source, outer, depth)
        values = self.pick(
            *[f"SELECT {self.whole(r)} {rows}"] * 3,
            f"SELECT count(*) {rows} GROUP BY {r}.g",
            f"SELECT {r}.n {rows} {self.pick('UNION', 'EXCEPT')} SELECT {outer}.k",
            f"SELECT rank() OVER (ORDER BY {r}.k) {rows}",
        )
        quantified = f"{self.pick('=', '<>', '<', '>=')} {self.pick('ANY', 'ALL')}"
        return self.pick(
            f"{self.pick('', 'NOT ')}EXISTS ({values})",
            f"{self.whole(outer)} {self.pick('IN', 'NOT IN', quantified)} ({values})",
        )


def exact(number):
    """Later steps compare it, so no rounding error may be left."""
    return f"round(({number})::DOUBLE + 1e-7, 3)"


def row(r, **own):
    columns = {name: f"{r}.{name}" for name in "kgnxt"} | own
    columns |= {name: f"({own[name]})::BIGINT" for name in "kn" if name in own}
    columns |= {"x": exact(own["x"])} if "x" in own else {}
    return ", ".join(f"{value} AS {name}" for name, value in columns.items())


def filtered(w, source):
    table, r = source()
    return f"SELECT {row(r, n=w.whole(r), x=w.number(r))} FROM {table} WHERE {w.test(r)}"


def grouped(w, source):
    table, r = source()
    keys = w.pick(
        *(
            f"{r}.k, {r}.g",
            f"{r}.k, {r}.g, {w.key(r)}",
            "1, 2",
            "ALL",
            f"ROLLUP ({r}.k, {r}.g)",
            f"CUBE ({r}.g, {r}.k)",
        ),
        *(f"{r}.g, ROLLUP ({r}.k)", f"GROUPING SETS (({r}.k), ({r}.g), ({r}.k, {r}.g), ())"),
    )
    has_keys = not keys.startswith(("ROLLUP", "CUBE", "GROUPING"))
    n = w.pick("count(*)", f"sum({w.whole(r)})", *[f"grouping({r}.k, {r}.g)"] * 2 * (not has_keys))
    x = w.pick(
        *[w.aggregate(r, has_keys=has_keys)] * 4,
        *[f"sum(count(*)) OVER (PARTITION BY {r}.g)"] * (keys != "ALL"),
    )
    having = w.pick("", "", " HAVING count(*) > 1", f" HAVING max({r}.n) > 0 OR {r}.k = 1")
    return f"SELECT {row(r, n=n, x=x, t=f'max({r}.t)')} FROM {table} GROUP BY {keys}{having}"


def by_expression(w, source):
    table, r = source()
    key, day = w.whole(r), f"date_trunc('day', {r}.t)"
    listed = f"string_agg({w.pick(f'{r}.g ORDER BY {w.order(r)}', f'DISTINCT {r}.g ORDER BY {r}.g')})"
    in_list = f"list({r}.n ORDER BY {w.order(r)}) FILTER (WHERE {w.test(r)})"
    own = row(r, k=f"({key}) + 1", g=listed, n=f"({in_list})[2]", x=w.aggregate(r), t=day)
    return f"SELECT {own} FROM {table} GROUP BY {key}, {day}"


def total(w, source):
    table, r = source()
    own = row(
        r, k="count(*)", g=f"min({r}.g)", n=f"sum({r}.n)", x=w.aggregate(r, has_keys=False), t=f"max({r}.t)"
    )
    return f"SELECT {own} FROM {table} WHERE {w.test(r)}"


def distinct(w, source):
    table, r = source()
    own = row(r, n=f"{r}.n % 2", x="1", t=f"date_trunc('month', {r}.t)")
    first = f"ON ({w.key(r)}) {row(r)} FROM {table} ORDER BY {w.order(r)}"
    return f"SELECT DISTINCT {w.pick(f'{own} FROM {table}', first)}"


def windowed(w, source):
    table, r = source()
    return f"SELECT {row(r, x=w.window(r))} FROM {table}"


def qualified(w, source):
    table, r = source()
    first = f"row_number() OVER (PARTITION BY {w.key(r)} ORDER BY {w.order(r)}) "
    first += w.pick("= 1", "<= 2", "< 3", "= 2")
    return f"SELECT {row(r)} FROM {table} QUALIFY {w.pick(first, f'{exact(w.window(r))} > 1')}"


def limited(w, source):
    table, r = source()
    query = f"SELECT {row(r)} FROM {table} ORDER BY {w.order(r)} LIMIT {w.pick(1, 3, 7)}"
    return query + w.pick("", "", " OFFSET 2")


def unnested(w, source):
    table, r = source()
    values = w.pick(f"range({r}.k % 4)", f"[{r}.n, {r}.k]")
    return w.pick(
        f"SELECT {row(r, n=f'unnest({values})')} FROM {table}",
        f"SELECT {row(r, n='u.v')} FROM {table}, unnest({values}) u(v) WHERE u.v <> 1",
        f"SELECT {row(r, n='u.v')} FROM {table} "
        f"LEFT JOIN (VALUES ('a', 1), ('b', 2), ('b', NULL)) u(g, v) ON u.g = {r}.g",
    )


def joined(w, source):
    (one, r), (other, s) = source(), source()
    link, kind = w.link(r, s), w.pick("", "LEFT", "LEFT", "RIGHT", "FULL")
    own = row(r, g=f"{s}.g", n=f"coalesce({s}.n, {r}.n)", x=f"{s}.x")
    return w.pick(
        *[f"SELECT {own} FROM {one} {kind} JOIN {other} ON {link}"] * 3,
        f"SELECT {own} FROM {one} {kind} JOIN {other} ON {link} WHERE {w.test(w.pick(r, s))}",
        f"SELECT {own} FROM {one}, {other} WHERE {link}",
        f"SELECT {row(r, k='k', g=f'{s}.g')} FROM {one} {kind} JOIN {other} USING (k)",
        f"SELECT {row(r)} FROM {one} {w.pick('SEMI', 'ANTI')} JOIN {other} ON {link}",
    )


def joined_thrice(w, source):
    (one, r), (other, s), (third, u) = source(), source(), source()
    own, kinds = row(r, g=f"{s}.g", n=f"{u}.n"), [w.pick("", "LEFT", "RIGHT", "FULL") for _ in range(2)]
    first, second = f"{r}.k = {s}.k AND {r}.g = {s}.g", f"{w.link(s, u)} AND {s}.k = {u}.k"
    return f"SELECT {own} FROM {one}" + w.pick(
        f" {kinds[0]} JOIN {other} ON {first} {kinds[1]} JOIN {third} ON {second}",
        f" {kinds[0]} JOIN ({other} {kinds[1]} JOIN {third} ON {second}) ON {first}",
        f", {third}, {other} WHERE {second} AND {first}",
    )


def joined_as_of(w, source):
    (one, r), (other, s) = source(), source()
    latest = f"(SELECT g, t, max(n) AS n FROM {other} GROUP BY ALL) {s}"
    link = f"{w.pick('', f'{r}.g = {s}.g AND ')}{r}.t {w.pick('>=', '>', '<=', '<')} {s}.t"
    own = row(r, n=f"{s}.n" if ".g" in link else f"hour({s}.t)")
    return f"SELECT {own} FROM {one} ASOF {w.pick('', 'LEFT')} JOIN {latest} ON {link}"


def lateral(w, source):
    table, r = source()
    rows, s = w.inner(source, r)
    inner = w.pick(
        f"{s}.n {rows} ORDER BY {w.order(s)} LIMIT 2", f"count(*) + {r}.k {rows}", f"DISTINCT {s}.k {rows}"
    )
    how = w.pick(", LATERAL {}", ", {}", " LEFT JOIN LATERAL {} ON true")
    return f"SELECT {row(r, n='side.v')} FROM {table}{how.format(f'(SELECT {inner}) side(v)')}"


def with_subquery(w, source):
    table, r = source()
    return w.pick(
        *[lambda: f"SELECT {row(r)} FROM {table} WHERE {w.subquery_test(source, r)}"] * 2,
        lambda: (
            f"SELECT {row(r)} FROM {table} WHERE {w.subquery_test(source, r)} "
            f"{w.pick('OR', 'AND')} {w.test(r)}"
        ),
        lambda: f"SELECT {row(r, n=w.subquery_test(source, r))} FROM {table}",
        lambda: f"SELECT {row(r, x=w.subquery_value(source, r))} FROM {table}",
    )


def combined(w, source):
    def part():
        table, r = source()
        return f"SELECT {row(r, n=f'{r}.n % 2', x='0', t='NULL::TIMESTAMP')} FROM {table}"

    def operator():
        return w.pick("UNION", "INTERSECT", "EXCEPT") + w.pick("", " ALL")

    return f"{part()} {operator()} {part()}" + w.pick(
        "", " ORDER BY ALL LIMIT 5", lambda: f" {operator()} {part()}"
    )


STEPS = {
    step.__name__: step
    for step in (
        *(filtered, grouped, by_expression, total, distinct, windowed, qualified, limited, unnested),
        *(joined, joined_thrice, joined_as_of, lateral, with_subquery, combined),
    )
}
STEPS |= {"windowed_too": windowed, "joined_too": joined, "with_subquery_too": with_subquery}


class SqlQuery:
    def __init__(self, seed, depth=2, step=None):
        writer = Writer(seed)
        body = writer.query(depth, step)
        definitions = ", ".join(f"{name} AS ({query})" for name, query in writer.definitions)
        self.sql = f"WITH {definitions} {body}" if definitions else body

    def __call__(self, *frames):
        return query_of(self.sql, "ab")(*frames)

    def __str__(self):
        return self.sql

    def compare(self, actual, frames):
        try:
            expected = rows_of(with_tables(dict(zip("ab", frames, strict=True))), self.sql)
        except (duckdb.InternalException, duckdb.NotImplementedException):
            return "beyond DuckDB"
        assert_same(actual, expected, tolerance=1e-7)
        return "compared"


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:]), make=SqlQuery, compare=SqlQuery.compare))
