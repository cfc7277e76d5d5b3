"""The error of each published run against its measured step time, as SVG."""

import html
import itertools
import math

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 340, 70, 600, 16, 290
LEAST_ERROR, MOST_ERROR = -0.6, 0.2
COLOURS = ["#bbbbbb", "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7"]


def label(x, y, text, anchor="middle", more=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{more}>{html.escape(text)}</text>'


def dot(x, y, colour):
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3.5" fill="{colour}" fill-opacity=".8"/>'


def plot(points_by_source):
    """A point is measured seconds and the relative error. Those off the scale sit on its edge."""
    times = [seconds for points in points_by_source.values() for seconds, _ in points]
    first, last = math.log10(min(times) / 1.5), math.log10(max(times) * 1.5)

    def x_of(seconds):
        return LEFT + (RIGHT - LEFT) * (math.log10(seconds) - first) / (last - first)

    def y_of(error):
        share = (MOST_ERROR - error) / (MOST_ERROR - LEAST_ERROR)
        return TOP + (BOTTOM - TOP) * min(max(share, 0), 1)

    middle = (TOP + BOTTOM) / 2
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        label((LEFT + RIGHT) / 2, HEIGHT - 10, "measured step time"),
        label(18, middle, "error of the prediction", more=f' transform="rotate(-90 18 {middle})"'),
    ]
    for tenths in range(round(10 * LEAST_ERROR), round(10 * MOST_ERROR) + 1):
        y, colour = y_of(tenths / 10), "#e4e4e4" if tenths else "#555555"
        parts.append(f'<path d="M{LEFT} {y:.0f}H{RIGHT}" stroke="{colour}"/>')
        parts.append(label(LEFT - 6, y + 4, f"{tenths / 10:+.0%}" if tenths else "0", "end"))
    for power in range(math.ceil(first), math.floor(last) + 1):
        x = x_of(10**power)
        parts.append(f'<path d="M{x:.0f} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>')
        parts.append(label(x, BOTTOM + 18, f"{10**power:g} s"))
    sources = zip(points_by_source.items(), itertools.cycle(COLOURS))
    for index, ((source, points), colour) in enumerate(sources):
        parts += [dot(x_of(seconds), y_of(error), colour) for seconds, error in points]
        y = TOP + 10 + 20 * index
        parts += [dot(RIGHT + 18, y, colour), label(RIGHT + 28, y + 4, str(source), "start")]
    return "\n".join([*parts, "</svg>\n"])
