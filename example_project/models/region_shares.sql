-- Each region's share of all revenue, beside its largest order. It reads a Polars view and a SQL view.
-- incremental: require
SELECT
    r.region,
    round(100 * r.amount / sum(r.amount) OVER (), 2) AS percent,
    (SELECT max(l.amount) FROM largest_orders l WHERE l.region = r.region) AS largest
FROM revenue r
