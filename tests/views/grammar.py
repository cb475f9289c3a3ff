"""Random queries, made of all the steps that the manual calls incremental.

Each step takes frames with the columns of SCHEMA, and `pick`, which makes its choices. Its result is filled
up to those columns again, so that any step can follow any other.
"""

import random
from datetime import datetime, timedelta

import polars as pl

from dagster_lake import union

SCHEMA = {"k": pl.Int64, "g": pl.String, "n": pl.Int64, "x": pl.Float64, "t": pl.Datetime("us")}
k, g, n, x, t = map(pl.col, SCHEMA)
START = datetime(2025, 1, 30)
UNITS = ["ms", "us", "ns"]
LABELS = pl.LazyFrame({"g": ["a", "b", "b", None], "label": [1, 2, 3, 4]})


def span(pick):
    return (t - START).cast(pl.Duration(pick(UNITS)))


def keys(pick):
    by_time = [t.dt.date(), t.dt.truncate("1mo"), t.dt.truncate("6h")]
    return pick([[k], [g], [k, g], [k % 2, g], [n > 0], [pick(by_time)], [g, pick(by_time)], [x]])


def value(pick):
    """A number for each row."""
    return pick(
        [
            *(n, k, x, x * n, x / 3, n / 49, (n * 7) // 0.7, x / n, x % 0.3, n.cast(pl.Float32) / 8),
            *(pl.when(g == "a").then(n).otherwise(k), pl.sum_horizontal("k", "n"), g.str.len_chars()),
            *(span(pick) / timedelta(hours=1), (span(pick) / 7).dt.total_seconds(), t.dt.day()),
            (span(pick) / 2.5).dt.total_minutes(),
            (t.dt.time() - (t - timedelta(minutes=50)).dt.time()) / timedelta(hours=1),
            g.replace_strict({"a": 1, "b": -1}, default=0),
        ]
    )


def condition(pick):
    return pick(
        [n > 0, g == "a", g.is_in({"b", "c"}), (x < 1) | k.is_null(), t >= START + timedelta(1), k != n]
    )


def running_total(pick):
    own = pick([value(pick), value(pick).filter(condition(pick)), n.drop_nulls()])
    flag = pick([condition(pick), condition(pick).filter(k > 1)])
    of_spans = pick([span(pick).sum(), span(pick).mean(), span(pick).max()]).dt.total_seconds()
    return pick(
        [
            *(
                own.sum(),
                own.mean(),
                own.count(),
                own.null_count(),
                own.len(),
                own.var(),
                own.std(0),
                pl.len(),
            ),
            *(own.min(), own.max(), own.max() - own.min(), own.n_unique(), g.n_unique(), of_spans),
            *(flag.any(), flag.all(), flag.any(ignore_nulls=False), flag.sum(), flag.mean()),
            *(own.sum().round(1), 1 - n.sum() / pl.len(), t.max().dt.hour(), g.min().str.len_bytes()),
            *(n.sort_by(n, k).first(), k.sort_by(n, k, descending=True).last(), n.max_by(n)),
            k.sort_by(n, k).drop_nulls().last(),
            t.mean().dt.epoch("s") // 7 % 1000,
            g.cast(pl.Enum(["c", "a", "b", "k", "n"])).max().to_physical(),
        ]
    )


def any_aggregate(pick):
    own = value(pick)
    others = [own.median(), own.quantile(0.3), own.sort().head(2).sum(), (own - own.mean()).abs().max()]
    return pick([running_total(pick), running_total(pick), pick(others)])


def totals(pick, aggregate=running_total):
    return {"total": aggregate(pick), "other": aggregate(pick)}


def of_whole_key(pick):
    own = value(pick)
    return pick([any_aggregate(pick), own - own.min(), own.rank(pick(["min", "dense"])), n.is_duplicated()])


def looking_back(pick):
    own = pick([n, k, x])
    return pick(
        [
            *(own.cum_sum(), own.cum_max(), own.cum_min(), own.cum_count(), pl.int_range(1, pl.len() + 1)),
            *(own.shift(), own.shift(2, fill_value=0), own.diff(), own.forward_fill(), n.rolling_sum(3)),
            *(n.rolling_mean(2, min_samples=1), t.diff().dt.total_minutes()),
        ]
    )


def in_order(pick):
    own = pick([n, k, x])
    others = [
        own.shift(-1),
        own.first(),
        own.last(),
        own.backward_fill(),
        own.cum_sum(reverse=True),
        n.rle_id(),
    ]
    return pick([looking_back(pick), pick(others)])


def ordered(rows, pick):
    """Only equal rows are tied. Then steps that keep the order, though they may replace what it came from."""
    by = pick([[t, k, n, x, g], [n, g, x, t, k], [k % 2, x, g, k, n, t]])
    flags = {flag: [pick([False, False, True]) for _ in by] for flag in ("descending", "nulls_last")}
    rows = rows.sort(by, **flags)
    for _ in range(pick([0, 0, 1, 2])):
        rows = pick(KEEPING_ORDER)(rows, pick)
    return rows


def by_time(rows):
    return rows.drop_nulls("t").sort(t, k, n, x, g)


KEEPING_ORDER = [
    lambda rows, pick: rows.filter(condition(pick)),
    lambda rows, pick: rows.with_columns(n=k, k=n % 3),
    lambda rows, pick: rows.with_columns(t=pl.lit(START)),
    lambda rows, pick: rows.rename({"k": "n", "n": "k"}),
    lambda rows, pick: rows.reverse(),
    lambda rows, pick: rows.with_columns(k=pl.concat_list(k, n)).explode("k"),
    lambda rows, pick: rows.with_columns(n=n.cum_sum().over("g")),
    lambda rows, pick: rows.unique("k", keep="first", maintain_order=True),
]


def groups(rows, pick):
    return filled(rows.group_by(pick([["k"], ["k", "g"], ["t"]])).agg(n.sum(), x.max()))


UNARY = {
    "filter": lambda rows, pick: pick([rows.filter, rows.remove])(condition(pick)),
    "columns": lambda rows, pick: rows.with_columns(k=k % 3, total=value(pick)),
    "selectors": lambda rows, pick: rows.with_columns(pl.selectors.integer() + 1, pl.col("^x$").abs()),
    "nulls": lambda rows, pick: pick(
        [rows.drop_nulls("g"), rows.drop_nans(), rows.fill_null(1), rows.fill_nan(2)]
    ),
    "rename": lambda rows, pick: rows.rename(str.upper).drop("N").rename(str.lower),
    "explode": lambda rows, pick: rows.with_columns(k=pl.concat_list(k, n).list.drop_nulls()).explode("k"),
    "unnest": lambda rows, pick: rows.select("k", "g", both=pl.struct(n, x)).unnest("both"),
    "unpivot": lambda rows, pick: rows.unpivot(["k", "n"], index=["x", "t"]).rename(
        {"variable": "g", "value": "n"}
    ),
    "constant": lambda rows, pick: rows.with_columns(n=pl.lit(49.0)).with_columns(total=(k * 49 / n).round()),
    "totals": lambda rows, pick: rows.group_by(keys(pick)).agg(**totals(pick)),
    "aggregates": lambda rows, pick: rows.group_by(keys(pick)).agg(**totals(pick, any_aggregate)),
    "grand totals": lambda rows, pick: rows.select(**totals(pick)),
    "shorthand": lambda rows, pick: getattr(rows.drop("t").group_by("g"), pick(["sum", "max", "median"]))(),
    "having": lambda rows, pick: rows.group_by(keys(pick)).having(pl.len() > 1).agg(**totals(pick)),
    "pivot": lambda rows, pick: rows.pivot(
        "g",
        ["a", "b"],
        index="k",
        values="n",
        aggregate_function=pick(["sum", "max", "mean", "len", "median"]),
    ).rename({"a": "total", "b": "other"}),
    "distinct": lambda rows, pick: pick([rows, rows.select("k", "g")]).unique(keep=pick(["any", "none"])),
    "window": lambda rows, pick: rows.with_columns(
        total=of_whole_key(pick).over(keys(pick)), other=of_whole_key(pick).over(keys(pick))
    ),
    "nested window": lambda rows, pick: rows.with_columns(total=(n - n.min().over("k")).max().over("g")),
    "window filter": lambda rows, pick: rows.filter(n == n.max().over(keys(pick))),
    "order_by": lambda rows, pick: rows.with_columns(
        total=in_order(pick).over(keys(pick), order_by=[t, k, n, x, g])
    ),
    "sorted window": lambda rows, pick: ordered(rows, pick).with_columns(
        total=in_order(pick).over(keys(pick))
    ),
    "running": lambda rows, pick: rows.sort(t, k, n, x, g).with_columns(
        total=looking_back(pick), other=looking_back(pick).over("g")
    ),
    "row index": lambda rows, pick: by_time(rows).with_row_index("total", pick([0, 1])),
    "latest": lambda rows, pick: ordered(rows, pick).unique(
        pick(["k", ["k", "g"]]), keep=pick(["first", "last"])
    ),
    "ends": lambda rows, pick: (
        ordered(rows, pick)
        .group_by(keys(pick))
        .agg(total=pick([n.first(), n.filter(k > 0).last(), n.diff().max()]), other=pick([k.last(), k.sum()]))
    ),
    "top": lambda rows, pick: pick([rows.top_k, rows.bottom_k])(
        3, by=[n, k, t, g, x], reverse=pick([True, False])
    ),
    "head": lambda rows, pick: getattr(ordered(rows, pick), pick(["head", "tail"]))(pick([0, 1, 4])),
    "slice": lambda rows, pick: ordered(rows, pick).slice(2, 3),
    "places": lambda rows, pick: getattr(ordered(rows, pick).group_by("g"), pick(["head", "tail"]))(
        2
    ).with_columns(total=pl.int_range(1, pl.len() + 1).over("g")),
    "sessions": lambda rows, pick: (
        by_time(rows)
        .with_columns(new=(t.diff().over("g") > timedelta(hours=9)).fill_null(True))
        .group_by("g", k=pl.col("new").cum_sum().over("g"))
        .agg(t.min(), n=pl.len())
    ),
    "dynamic": lambda rows, pick: (
        by_time(rows)
        .group_by_dynamic(
            "t",
            every=pick(["6h", "1d", "1w", "1mo"]),
            group_by=pick([None, "g"]),
            label=pick(["left", "right"]),
        )
        .agg(**totals(pick, any_aggregate))
    ),
    "shifted dynamic": lambda rows, pick: (
        by_time(rows)
        .group_by_dynamic(
            "t",
            closed=pick(["left", "right"]),
            group_by=pick([None, "g"]),
            **pick(
                [
                    {
                        "every": pick(["6h", "1d", "1w"]),
                        "offset": pick([None, "5h", "-2h", "2d", timedelta(-3)]),
                    },
                    {"every": "1w", "start_by": pick(["monday", "thursday", "sunday"])},
                ]
            ),
        )
        .agg(**totals(pick))
    ),
    "rolling": lambda rows, pick: (
        by_time(rows)
        .rolling(
            "t", period=pick(["7h", "2d"]), group_by=pick([None, "g"]), closed=pick(["right", "both", "left"])
        )
        .agg(total=pick([n.sum(), n.max(), n.mean()]), other=pl.len())
    ),
    "rolling by": lambda rows, pick: by_time(rows).with_columns(
        total=n.fill_null(0).rolling_sum_by("t", "1d").over("g")
    ),
    "share": lambda rows, pick: groups(rows, pick).with_columns(total=of_whole_key(pick)),
    "after groups": lambda rows, pick: ordered(groups(rows, pick), pick).with_columns(total=in_order(pick)),
    "any step": lambda rows, pick: pick(
        [lambda each: each.gather_every(2), lambda each: each.shift(1), lambda each: each.slice(-3, 2)]
    )(ordered(groups(rows, pick), pick)),
    "lookup": lambda rows, pick: rows.join(LABELS, "g", pick(["inner", "left", "anti", "full"])).rename(
        {"label": "total"}, strict=False
    ),
    "named groups": lambda rows, pick: (
        groups(rows, pick).join(rows.select("k", label=g), "k").with_columns(total=of_whole_key(pick))
    ),
    "reused": lambda rows, pick: rows.join(
        rows.group_by("k").agg(total=any_aggregate(pick)), "k", validate="m:1"
    ),
    "twice": lambda rows, pick: union([rows.filter(condition(pick)), rows]),
}
TIED = {
    "any row": lambda rows, pick: rows.unique(pick(["k", "g"])),
    "tied last": lambda rows, pick: rows.group_by("g").agg(pl.col("n", "x").sort_by("k").last()),
    "tied max": lambda rows, pick: rows.group_by("g").agg(n.max_by(k), x.min_by(t)),
    "tied top": lambda rows, pick: pick([rows.top_k(3, by=k), rows.sort(n).group_by("g").head(2)]),
    "tied window": lambda rows, pick: rows.sort(k).with_columns(total=in_order(pick).over("g")),
    "tied rank": lambda rows, pick: rows.with_columns(total=k.rank("ordinal").over("g")).filter(total=1),
}
"""These leave it open which row wins."""


def _joined(left, right, pick):
    how, on = pick(["inner", "left", "right", "full"]), pick([["k"], ["k", "g"], ["t"], ["x"]])
    rows = left.join(right, on, how, nulls_equal=pick([False, True]), coalesce=pick([None, True, False]))
    return rows.with_columns(total=pl.col("n_right"))


BINARY = {
    "union": lambda left, right, pick: union(left, right.drop("n"), how="diagonal"),
    "join": _joined,
    "join again": _joined,
    "join by expression": lambda left, right, pick: left.join(
        right, left_on=k + 1, right_on=k.cast(pl.Int32), how=pick(["inner", "left"])
    ).with_columns(x="x_right"),
    "join of few": lambda left, right, pick: _joined(left, right.filter(n == 5, g="a"), pick),
    "semi": lambda left, right, pick: left.join(
        right, pick([["g"], ["k", "g"]]), pick(["semi", "anti"]), nulls_equal=pick([False, True])
    ),
    "as of": lambda left, right, pick: (
        by_time(left)
        .join_asof(
            by_time(right).unique(["t"], keep="last").sort("t"),
            on="t",
            by=pick([None, "g"]),
            strategy=pick(["backward", "forward", "nearest"]),
            tolerance=pick([None, "1d"]),
            allow_exact_matches=pick([True, False]),
            check_sortedness=False,
        )
        .with_columns(total=pl.col("n_right"))
    ),
}


def filled(rows):
    """A step's `total` and `other` take the places of `x` and `n`."""
    schema = rows.collect_schema()
    columns = {name: pl.col(name) if name in schema else pl.lit(None) for name in SCHEMA}
    if "total" in schema:
        columns["x"] = pl.col("total")
    if "other" in schema:
        columns["n"] = (pl.col("other").cast(pl.Float64) + 0.013).floor().cast(pl.Int64, strict=False) % 1000
    return rows.select(each.cast(SCHEMA[name]).alias(name) for name, each in columns.items())


def rounded(rows):
    """So that the last bits of a float do not decide what a later step does. The offset avoids halves."""
    return rows.with_columns((x + 3.3e-6).round(3).round_sig_figs(7) + 0.0)


class Query:
    """A function of two frames. With `shuffled`, ties fall differently each time."""

    def __init__(self, seed, depth=3, step=None):
        chance = random.Random(seed)
        self._seed = chance.random()
        if depth == 0:
            self._step, self._parts = chance.randrange(2), []
        else:
            self._step = step or chance.choice(list(chance.choice([UNARY] * 6 + [BINARY] * 3 + [TIED])))
            depths = [chance.randrange(depth) for _ in range(2)] if self._step in BINARY else [depth - 1]
            self._parts = [Query(chance.random(), each) for each in depths]
        self.has_ties = self._step in TIED or any(part.has_ties for part in self._parts)

    def __call__(self, *inputs, shuffled=False):
        if not self._parts:
            return inputs[self._step].select(list(SCHEMA))
        parts = [rounded(part(*inputs, shuffled=shuffled)) for part in self._parts]
        if shuffled:
            parts = [part.collect().sample(fraction=1, shuffle=True).lazy() for part in parts]
        return filled((UNARY | TIED | BINARY)[self._step](*parts, random.Random(self._seed).choice))

    def __repr__(self):
        return f"{self._step}({', '.join(map(repr, self._parts))})" if self._parts else f"t{self._step}"


def random_rows(chance, count):
    values = [
        [0, 1, 2, 3, 4, None],
        ["a", "b", "c", None],
        [-1, 0, 2, 5, None],
        [0.5, -2.25, 8.0, 0.1, 0.7, 1000.3, None] * 6 + [float("nan"), float("inf")],
        [*(START + timedelta(hours=5 * each, minutes=each) for each in range(0, 24, 2)), None],
    ]
    rows = pl.DataFrame([list(map(chance.choice, values)) for _ in range(count)], SCHEMA, orient="row")
    return pl.concat([rows, rows.head(count // 5)])
