"""Draws the chart in the docs from the output of `throughput`.

python -m tests.benchmarks.throughput | python -m tests.benchmarks.chart > docs/images/throughput.svg
"""

import json
import sys

COLOURS = {"gateline": "#1f6f8b", "keelgate": "#b0b7bd"}
MARGIN, MAX_WIDTH, HEIGHT, GROUP_HEIGHT = 120, 500, 18, 52


def render_chart(rows):
    rates = {(row["what"], row.get("in_flight") or row["concurrency"]): row["ok_per_s"] for row in rows}
    levels, max_rate = sorted({level for _, level in rates}), max(rates.values())
    parts = ['<text x="16" y="26" font-weight="bold">Governed WRITEs a second, on two cores</text>']
    for group, level in enumerate(levels):
        top = 48 + group * GROUP_HEIGHT
        parts.append(
            f'<text x="{MARGIN - 10}" y="{top + HEIGHT + 4}" text-anchor="end">{level:,} in flight</text>'
        )
        for index, (product, colour) in enumerate(COLOURS.items()):
            if rate := rates.get((product, level)):
                y, width = top + index * (HEIGHT + 2), max(MAX_WIDTH * rate / max_rate, 1)
                parts.append(
                    f'<rect x="{MARGIN}" y="{y}" width="{width:.0f}" height="{HEIGHT}" fill="{colour}"/>'
                )
                parts.append(
                    f'<text x="{MARGIN + width + 6:.0f}" y="{y + 14}">{product.title()} {rate:,.0f}</text>'
                )
    size = f'width="{MARGIN + MAX_WIDTH + 130}" height="{52 + len(levels) * GROUP_HEIGHT}"'
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>\n<rect {size} fill="#fff"/>'
    return "\n".join([header, *parts, "</svg>"])


if __name__ == "__main__":
    print(render_chart([row for row in map(json.loads, sys.stdin) if row["what"] in COLOURS]))
