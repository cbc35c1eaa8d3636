"""Name points, so that no name covers another, crosses a leader or leaves its panel."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pymc_scores.plots.canvas import Canvas, Panel

SIZE = 8  # of the font, in points
FIRST_WIDE = 0x2000  # characters beyond this code point, such as Chinese ones, are taken to be wide


class PanelSize(NamedTuple):
    """A panel's limits along x and y, and its width and height in the unit of the font."""

    limits: tuple[tuple[float, float], tuple[float, float]]
    extent: tuple[float, float]


def name_points(canvas: Canvas, panel: Panel, frame: PanelSize, points: np.ndarray, texts: Mapping[int, str]) -> None:
    """`texts` maps rows of `points` to their names, the most wanted first.

    Each goes to the left or right of its point, or some lines above or below with a leader: wherever it is nearest
    and hides fewest points.
    """
    given = canvas.visuals.get("labels")
    em = given.get("size") if isinstance(given, Mapping) else None
    em = em if isinstance(em, int | float) else canvas.font(SIZE)
    extent = np.array(frame.extent)
    (low, high) = np.transpose(frame.limits)
    scale = extent / (high - low)
    line = 1.35 * em
    places = (points - low) * scale
    lines = int(extent[1] / line)
    sides, shifts = (grid.ravel() for grid in np.meshgrid([1, -1], np.arange(-2 * lines, 2 * lines + 1) / 2))
    taken: list[tuple[np.ndarray, np.ndarray]] = []
    for i, text in texts.items():
        half = np.array([em * _width(text), line]) / 2
        aside = places[i] + np.column_stack([sides * (half[0] + em / 2), shifts * line])
        centres = np.column_stack([aside[:, 0].clip(half[0], max(half[0], extent[0] - half[0])), aside[:, 1]])
        ends = places[i].clip(centres - half, centres + half)  # of the leaders
        leaders = (places[i] + ends) / 2, np.abs(places[i] - ends) / 2
        is_free = ((centres >= half) & (centres <= extent - half + 1e-9)).all(axis=1) & (
            leaders[1].max(axis=1) > em / 8
        )
        for centre, other in taken:
            is_free &= (np.abs(centres - centre) >= half + other).any(axis=1)
            is_free &= (np.abs(leaders[0] - centre) >= leaders[1] + other).any(axis=1)
        free = np.flatnonzero(is_free)
        if not len(free):
            continue
        hidden = np.array([(np.abs(places - centres[k]) < half + 0.25 * em).all(axis=1).sum() for k in free])
        k = free[np.argmin(np.abs(shifts[free]) + 6 * np.sqrt(hidden))]
        taken += [(centres[k], half), (leaders[0][k], leaders[1][k])]
        # The text is anchored at the side of its box that faces the point, or in the middle if the point is under it.
        side = sides[k] * (centres[k, 0] == aside[k, 0])
        x, y = low + (centres[k] - [side * half[0], 0]) / scale
        style = {"horizontal_align": ("center", "left", "right")[side], "size": em, "color": "B1"}
        canvas.draw("labels", "text", panel, x, y, canvas.plain(text), **style)
        if shifts[k]:
            leader = np.column_stack([points[i], low + ends[k] / scale])
            canvas.primitives.line(*leader, canvas.target(panel), color="B3", width=0.6)


def _width(text: str) -> float:
    """In ems, and on the generous side."""
    return 0.3 + sum(1.05 if c in "MWmw@%" or ord(c) > FIRST_WIDE else 0.8 if c.isupper() else 0.65 for c in text)
