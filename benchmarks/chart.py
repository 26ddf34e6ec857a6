"""Renders the throughput bar chart of docs/reference/performance.md."""

from collections.abc import Mapping

_ROW_HEIGHT, _MAX_BAR_WIDTH, _RIGHT_MARGIN = 34, 440, 90
_CHARACTER_WIDTH, _LABEL_PADDING = 8, 20
_HIGHLIGHT_COLOR, _DEFAULT_COLOR = "#1f6feb", "#8b949e"


def render_bar_chart(rates: Mapping[str, float], highlighted_name: str) -> str:
    height, scale = _ROW_HEIGHT * (len(rates) + 1) + 12, _MAX_BAR_WIDTH / max(rates.values())
    left_margin = _CHARACTER_WIDTH * max(map(len, rates)) + _LABEL_PADDING
    chart_width = left_margin + _MAX_BAR_WIDTH + _RIGHT_MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{chart_width}" height="{height}" '
        'font-family="sans-serif" font-size="14">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left_margin}" y="24" font-weight="bold">Decisions per second</text>',
    ]
    for row, name in enumerate(sorted(rates, key=rates.get, reverse=True), 1):
        y, width = row * _ROW_HEIGHT + 4, rates[name] * scale
        color = _HIGHLIGHT_COLOR if name == highlighted_name else _DEFAULT_COLOR
        rate = round(rates[name], -2)
        lines += [
            f'<text x="{left_margin - 10}" y="{y + 17}" text-anchor="end">{name}</text>',
            f'<rect x="{left_margin}" y="{y}" width="{width:.0f}" height="24" fill="{color}"/>',
            f'<text x="{left_margin + width + 8:.0f}" y="{y + 17}">{rate:,.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
