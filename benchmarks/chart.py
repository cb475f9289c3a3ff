"""`python -m benchmarks.chart` draws the table of merges in docs/reference/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, WIDTH, ROW = 200, 440, 26


def chart(rows):
    longest, parts = max(seconds for _, seconds in rows), []
    for number, (label, seconds) in enumerate(rows):
        top, length = 40 + ROW * number, round(WIDTH * seconds / longest, 1)
        colour = "#4f43dd" if "dagster-lake" in label else "#a0a4b0"
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="18" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6}" y="{top + 14}">{seconds} s</text>',
        ]
    size = f'width="{LEFT + WIDTH + 70}" height="{50 + ROW * len(rows)}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
            f'<rect {size} fill="white"/>',
            '<text x="12" y="22" font-weight="bold">Merging 10,000 rows into 10 million</text>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    table = (DOCS / "reference/performance.md").read_text().partition("## Merge")[2].partition("\n## ")[0]
    found = re.findall(r"^\| (Delta|Iceberg|Hudi) \| ([^|]+) \| ([\d.]+) \|", table, re.MULTILINE)
    (DOCS / "images/merge.svg").write_text(
        chart([(f"{format}: {engine}", float(time)) for format, engine, time in found])
    )
