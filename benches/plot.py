"""The processor-time table as an SVG bar chart."""

from html import escape

# By how a server's name starts. The first that fits counts.
COLOURS = {"Levee, ": "#3bc9db", "Levee": "#0b7285", "bare": "#ced4da", "": "#868e96"}
LEFT, BARS, ROW = 420, 330, 15


def svg(micros: dict[str, dict[str, float]]) -> str:
    shapes = [
        '<text x="10" y="20" font-weight="bold">Processor time per request in µs; each group has its own scale</text>'
    ]
    y = 34
    for workload, servers in micros.items():
        shapes.append(f'<text x="10" y="{y + 11}">{escape(workload)}</text>')
        for name, value in servers.items():
            width = BARS * value / max(servers.values())
            colour = next(colour for start, colour in COLOURS.items() if name.startswith(start))
            shapes += [
                f'<text x="{LEFT - 6}" y="{y + 11}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LEFT}" y="{y + 1}" width="{width:.0f}" height="{ROW - 3}" fill="{colour}"/>',
                f'<text x="{LEFT + width + 5:.0f}" y="{y + 11}">{value:.1f}</text>',
            ]
            y += ROW
        y += 10
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{y}" font-family="sans-serif" font-size="12">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
