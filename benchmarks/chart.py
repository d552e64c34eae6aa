"""The ratios as a bar chart in SVG, on a logarithmic scale."""

import math
from html import escape

LEFT, WIDTH, STEP, TICKS = 470, 400, 28, (0.5, 1, 2, 5, 10, 20, 50, 100)


def place(ratio):
    bounded = min(max(ratio, TICKS[0]), TICKS[-1])
    return round(LEFT + WIDTH * math.log(bounded / TICKS[0]) / math.log(TICKS[-1] / TICKS[0]), 1)


def chart(rows):
    bottom = 44 + STEP * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="930" height="{bottom + 30}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{LEFT}" y="22" font-weight="bold">Times as fast as the peer</text>',
    ]
    for tick in TICKS:
        parts.append(f'<path d="M{place(tick)} 36V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{place(tick)}" y="{bottom + 18}" text-anchor="middle" fill="#555">{tick}x</text>')
    for index, row in enumerate(rows):
        ratio, top = row.ratio, 44 + STEP * index
        start, end = sorted((place(1), place(ratio)))
        colour = "#2a6fb0" if ratio >= 1 else "#c0622b"
        label = escape(f"{row.work} ({row.peer})".replace("`", ""))
        parts += [
            f'<text x="{LEFT - 10}" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{start}" y="{top}" width="{end - start:.1f}" height="19" fill="{colour}"/>',
            f'<text x="{end + 6}" y="{top + 14}">{ratio:.1f}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
