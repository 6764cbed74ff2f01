"""Draws the manual's chart from a run's results: `python -m benchmarks.chart RESULTS.json`."""

import json
from xml.sax.saxutils import escape

import click

SUBJECT = "mqproxy+embedded"
COLOURS = {SUBJECT: "#2b59d9", "rabbitmq": "#e8862e", "activemq": "#7d8596", "artemis": "#b9bfcb"}
WIDTH, LEFT, LONGEST, BAR, GAP, TOP = 760, 90, 540, 11, 14, 58


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def draw(lines):
    parts = [text(12, 20, "STOMP, per second; each row has its own scale", 'font-weight="600"')]
    for place, (name, colour) in enumerate(COLOURS.items()):
        x = LEFT + 150 * place
        parts += [f'<rect x="{x}" y="32" width="10" height="10" fill="{colour}"/>']
        parts += [text(x + 15, 41, name)]
    y = TOP
    for line in lines:
        figures = line["figures"]
        parts.append(text(12, y + BAR - 1, line["row"], 'font-weight="600"'))
        for name, colour in COLOURS.items():
            length = LONGEST * figures[name] / max(figures.values())
            label = f"{figures[name]:,.0f}" + (
                f" ({line['ratio']:.1f}x)" if name == SUBJECT else ""
            )
            size = f'width="{length:.0f}" height="{BAR - 1}"'
            parts.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{colour}"/>')
            parts.append(text(LEFT + length + 5, y + BAR - 2, label, 'font-size="10"'))
            y += BAR
        y += GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}"'
            ' font-family="sans-serif" font-size="12" fill="#1d2330">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>",
        ]
    )


@click.command()
@click.argument("results", type=click.File())
def main(results):
    """Print an SVG of the embedded backend beside the brokers' own STOMP ports."""
    tables = json.load(results)["comparisons"]
    table = next(t for t in tables if (t["protocol"], t["targets"][0]) == ("stomp", SUBJECT))
    click.echo(draw([line for line in table["lines"] if line["unit"] == "/s"]))


if __name__ == "__main__":
    main()
