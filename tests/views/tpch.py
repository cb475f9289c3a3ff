"""Six queries of TPC-H in Polars, with the benchmark's validation parameters."""

from datetime import date
from decimal import Decimal

import polars as pl

c = pl.col
REVENUE = c("l_extendedprice") * (1 - c("l_discount"))
SHIPPED_IN_1994 = c("l_shipdate").dt.year() == 1994


def q1(lineitem):
    return (
        lineitem.filter(c("l_shipdate") <= date(1998, 9, 2))
        .group_by("l_returnflag", "l_linestatus")
        .agg(
            c("l_quantity", "l_extendedprice").sum().name.prefix("sum_"),
            c("l_quantity", "l_extendedprice", "l_discount").mean().name.prefix("avg_"),
            sum_disc_price=REVENUE.sum(),
            sum_charge=(REVENUE * (1 + c("l_tax"))).sum(),
            count_order=pl.len(),
        )
        .sort("l_returnflag", "l_linestatus")
    )


def q3(customer, orders, lineitem):
    return (
        customer.filter(c_mktsegment="BUILDING")
        .join(orders, left_on="c_custkey", right_on="o_custkey")
        .join(lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .filter(c("o_orderdate") < date(1995, 3, 15), c("l_shipdate") > date(1995, 3, 15))
        .group_by("o_orderkey", "o_orderdate", "o_shippriority")
        .agg(revenue=REVENUE.sum())
        .sort("revenue", "o_orderdate", descending=[True, False])
        .head(10)
    )


def q5(region, nation, customer, orders, lineitem, supplier):
    return (
        region.join(nation, left_on="r_regionkey", right_on="n_regionkey")
        .join(customer, left_on="n_nationkey", right_on="c_nationkey")
        .join(orders, left_on="c_custkey", right_on="o_custkey")
        .join(lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .join(supplier, left_on=["l_suppkey", "n_nationkey"], right_on=["s_suppkey", "s_nationkey"])
        .filter(c("r_name") == "ASIA", c("o_orderdate").dt.year() == 1994)
        .group_by("n_name")
        .agg(revenue=REVENUE.sum())
        .sort("revenue", descending=True)
    )


def q6(lineitem):
    is_discounted = c("l_discount").is_between(Decimal("0.05"), Decimal("0.07"))
    return lineitem.filter(SHIPPED_IN_1994, is_discounted, c("l_quantity") < 24).select(
        revenue=(c("l_extendedprice") * c("l_discount")).sum()
    )


def q10(customer, orders, lineitem, nation):
    return (
        customer.join(orders, left_on="c_custkey", right_on="o_custkey")
        .join(lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .join(nation, left_on="c_nationkey", right_on="n_nationkey")
        .filter(c("o_orderdate").is_between(date(1993, 10, 1), date(1993, 12, 31)), l_returnflag="R")
        .group_by("c_custkey", "c_name", "c_acctbal", "c_phone", "n_name", "c_address", "c_comment")
        .agg(revenue=REVENUE.sum())
        .sort("revenue", descending=True)
        .head(20)
    )


def q12(orders, lineitem):
    is_urgent = c("o_orderpriority").is_in(["1-URGENT", "2-HIGH"])
    return (
        orders.join(lineitem, left_on="o_orderkey", right_on="l_orderkey")
        .filter(
            c("l_shipmode").is_in(["MAIL", "SHIP"]),
            c("l_commitdate") < c("l_receiptdate"),
            c("l_shipdate") < c("l_commitdate"),
            c("l_receiptdate").dt.year() == 1994,
        )
        .group_by("l_shipmode")
        .agg(high_line_count=is_urgent.sum(), low_line_count=(~is_urgent).sum())
        .sort("l_shipmode")
    )


QUERIES = [q1, q3, q5, q6, q10, q12]
