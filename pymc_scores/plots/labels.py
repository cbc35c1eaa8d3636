"""Write names beside some points of a scatter plot, so that no name covers another or leaves the panel.

The names are placed one at a time. Each is tried to the left and to the right of its point, at every half line of
height. A name that is above or below its point is joined to it by a thin line, a *leader*. Of the places that overlap
no earlier name or leader, the best is near the point and hides few other points. A name with no such place is left out.

The search measures from the panel's lower left corner, in the unit in which the backend gives font sizes (points, for
matplotlib). An *em* is the size of the font in that unit.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pymc_scores.plots.canvas import FAINT, FOREGROUND, Canvas, Panel

FONT_SIZE = 8  # This is the default, in points.
LINE_HEIGHT = 1.35  # A line of text is this many ems high.
COST_OF_HIDING = 6  # Hiding one point is as bad as moving this many lines away. It grows as the root of their number.
ROUNDING = 1e-9  # A name that was moved to the panel's edge must not count as outside it through rounding.

# These are generous widths of characters, in ems.
WIDE = 1.05
CAPITAL = 0.8
ORDINARY = 0.65
PADDING = 0.3
FIRST_WIDE = 0x2000  # Characters beyond this code point, such as Chinese ones, are taken to be wide.


class PanelSize(NamedTuple):
    """A panel's limits along x and y, and its width and height in the unit of font sizes."""

    limits: tuple[tuple[float, float], tuple[float, float]]
    extent: tuple[float, float]


class _Boxes(NamedTuple):
    """One rectangle or several, by centre and by half of the width and height. The last axis of each is (x, y)."""

    centre: np.ndarray
    half: np.ndarray

    def avoid(self, other: "_Boxes") -> np.ndarray:
        """Whether each of these rectangles is clear of one other."""
        return (np.abs(self.centre - other.centre) >= self.half + other.half).any(axis=1)


class _Placement(NamedTuple):
    """Where one name goes."""

    name: _Boxes
    leader: _Boxes  # This is the rectangle of which the leader is a diagonal.
    leader_end: np.ndarray
    side: int  # It is 1 to the right of the point, −1 to the left, and 0 if the panel's edge pushed the name back.
    lines_up: float


def name_points(canvas: Canvas, panel: Panel, frame: PanelSize, points: np.ndarray, texts: Mapping[int, str]) -> None:
    """Write names beside some of the `points`, which have shape (n, 2) and are in the units of the data.

    `texts` maps rows of `points` to their names. The earlier names get the first choice of places.
    """
    em = _font_size(canvas)
    extent = np.array(frame.extent)
    low, high = np.transpose(frame.limits)
    scale = extent / (high - low)
    positions = (points - low) * scale
    taken: list[_Boxes] = []
    for i, text in texts.items():
        placed = _place(text, positions[i], positions, taken, extent, em)
        if placed is None:
            continue
        taken += [placed.name, placed.leader]
        # The true width of the text is unknown, so it is anchored at the side of its box that faces the point.
        anchor = placed.name.centre - [placed.side * placed.name.half[0], 0]
        x, y = low + anchor / scale
        alignment = {1: "left", -1: "right", 0: "center"}[placed.side]
        canvas.draw(
            "labels", "text", panel, x, y, canvas.plain(text), horizontal_align=alignment, size=em, color=FOREGROUND
        )
        if placed.lines_up != 0:
            xs, ys = np.column_stack([points[i], low + placed.leader_end / scale])
            canvas.primitives.line(xs, ys, canvas.target(panel), color=FAINT, width=0.6)


def _font_size(canvas: Canvas) -> float:
    """The size that the user gave for the "labels" visual, if it is a number, or else the default."""
    given = canvas.visuals.get("labels")
    size = given.get("size") if isinstance(given, Mapping) else None
    return size if isinstance(size, int | float) else canvas.font(FONT_SIZE)


def _place(
    text: str, point: np.ndarray, all_points: np.ndarray, taken: list[_Boxes], extent: np.ndarray, em: float
) -> _Placement | None:
    """The best place for the name of one point, in a panel of size `extent`. None if no place is free."""
    line = LINE_HEIGHT * em
    half = np.array([em * _width(text), line]) / 2
    n_lines = int(extent[1] / line)
    half_lines = np.arange(-2 * n_lines, 2 * n_lines + 1)
    sides = np.tile([1, -1], len(half_lines))
    lines_up = np.repeat(half_lines / 2, 2)

    # Each candidate lies half an em to one side of the point, unless it must move back to stay within the panel.
    wanted_x = point[0] + sides * (half[0] + em / 2)
    x = wanted_x.clip(half[0], max(half[0], extent[0] - half[0]))
    centres = np.column_stack([x, point[1] + lines_up * line])
    names = _Boxes(centres, half)
    leader_ends = point.clip(centres - half, centres + half)  # These are the places on the names nearest to the point.
    leaders = _Boxes(centre=(point + leader_ends) / 2, half=np.abs(point - leader_ends) / 2)

    is_inside = ((centres >= half) & (centres <= extent - half + ROUNDING)).all(axis=1)
    # A name must lie over a quarter of an em from its own point, which is an eighth for half of the leader.
    is_clear_of_point = leaders.half.max(axis=1) > em / 8
    is_free = is_inside & is_clear_of_point
    for box in taken:
        is_free &= names.avoid(box) & leaders.avoid(box)
    free = np.flatnonzero(is_free)
    if len(free) == 0:
        return None

    reach = half + em / 4  # A point that only touches the name counts as hidden too.
    n_hidden = np.array([(np.abs(all_points - centres[k]) < reach).all(axis=1).sum() for k in free])
    best = free[np.argmin(np.abs(lines_up[free]) + COST_OF_HIDING * np.sqrt(n_hidden))]
    return _Placement(
        name=_Boxes(centres[best], half),
        leader=_Boxes(leaders.centre[best], leaders.half[best]),
        leader_end=leader_ends[best],
        side=int(sides[best]) if x[best] == wanted_x[best] else 0,
        lines_up=lines_up[best],
    )


def _width(text: str) -> float:
    """A generous estimate of the text's width, in ems."""
    return PADDING + sum(_character_width(character) for character in text)


def _character_width(character: str) -> float:
    if character in "MWmw@%" or ord(character) > FIRST_WIDE:
        return WIDE
    return CAPITAL if character.isupper() else ORDINARY
