"""A thin layer over arviz-plots, through which every plot draws. It hides how matplotlib and plotly differ.

A plot makes a `Canvas`, calls `open` to lay out the panels, draws in them, and returns `finish()`, which is an ArviZ
PlotCollection. The words are those of arviz-plots. A *primitive* is a drawing function, such as "line" or "scatter". A
*visual* is a named part of a plot, such as "ref_line", which the user can restyle or switch off with ``visuals=``. An
*artist* is the object that the backend returns for something drawn.

Sizes of figures are in hundredths of an inch. Fonts are in points for matplotlib, and in pixels for plotly.
"""

import html
import textwrap
from collections.abc import Mapping, Sequence
from importlib import import_module
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

type Visuals = Mapping[str, Mapping[str, Any] | bool] | None
# A variable of the plotted data and a model's name, which together say where to draw. The name is None for something
# that belongs to no one model. In a plot with one panel for all the models, the name only picks the colour.
type Panel = tuple[str, str | None]

# These are the codes of arviz-plots for styles that suit both a light and a dark theme.
BACKGROUND = "B0"
FOREGROUND = "B1"
MUTED = "B2"
FAINT = "B3"
DASHED = "C1"
MODEL_COLOUR = "C0"  # `Canvas.draw` replaces this by the colour of the model that is drawn.

NAME_WIDTH = 34  # A model's name is wrapped after this many characters.
LINE = 18  # This is the height of a line of text.
LEGEND_CHARACTER = 7  # This is the width allowed for a character of the legend.
LEGEND_FONT = 8.5
# In a grid of line plots, each panel gets this width, and this height besides its title.
PANEL_WIDTH = 340
PANEL_HEIGHT = 210
LEAST_GRID_WIDTH = 720
ROW_GAP = 60  # This is the gap between two rows of a grid, besides the titles of the lower row.
MOST_SPACING = 0.6  # The gaps between plotly's rows take up less than this share of the height.

# A plotly figure and its fonts are enlarged by these factors, since plotly measures them in pixels.
PLOTLY_FIGURE_SCALE = 1.15
PLOTLY_FONT_SCALE = 1.3
# A plotly figure without a size of its own has this one, in pixels.
PLOTLY_WIDTH = 700
PLOTLY_HEIGHT = 450
# When the size of plotly's panels is estimated, this many pixels are set aside for the text around them.
PLOTLY_SPARE_WIDTH = 140
PLOTLY_SPARE_HEIGHT = 70
POINTS_PER_INCH = 72
COLOURS = (
    "#1f6fb2", "#e07b00", "#1a9473", "#c23b4b", "#8661b8", "#8a5a3c",
    "#d765b0", "#2bb0cf", "#8f9410", "#24357a", "#5e6b73", "#7a1f5c",
)  # fmt: skip
DWARFS = 4  # A model whose range is over this many times another's would squash it if they shared a scale.
# Every plot has these visuals, besides its own.
_TEXT = ("heading", "legend", "title", "xlabel", "ylabel")


def wrapped(name: str, width: int = NAME_WIDTH) -> str:
    """The text with line breaks added, so that no line is longer than `width` characters."""
    return "\n".join(textwrap.fill(line, width) for line in name.splitlines())


def around(values: Any, margin: float = 0.05) -> tuple[float, float]:
    """Axis limits that hold all the finite values, with a share `margin` of their range to spare on each side."""
    finite = np.asarray(values)[np.isfinite(values)]
    spare = margin * np.ptp(finite)
    if spare == 0:
        spare = 1.0
    return finite.min() - spare, finite.max() + spare


def shared_limits(values: Sequence[Any], margin: float = 0.05) -> list[tuple[float, float]]:
    """Axis limits for each panel, from a list of the panels' values. All the limits include 0.

    Panels of similar range get the same limits, so that they can be compared by eye. One that would dwarf them does
    not.
    """
    with_zero = [np.append(own, 0) for own in values]
    ends = np.array([[np.nanmin(own), np.nanmax(own)] for own in with_zero])
    spans = np.ptp(ends, axis=1)
    # The panels are taken from the narrowest up, and one that dwarfs the first of the present group begins a new group.
    groups: list[list[int]] = []
    for i in np.argsort(spans).tolist():
        if not groups or spans[i] > DWARFS * spans[groups[-1][0]]:
            groups.append([])
        groups[-1].append(i)
    limits = {i: around(ends[group], margin) for group in groups for i in group}
    return [limits[i] for i in range(len(values))]


def most_lines(texts: Sequence[str]) -> int:
    """The number of lines in the tallest of the texts."""
    return 1 + max(text.count("\n") for text in texts)


def grid_size(n_rows: int, n_columns: int, titles: Sequence[str]) -> tuple[tuple[float, float], float]:
    """The (width, height) of a grid of titled line plots, and the gap that the text between two of its rows needs."""
    title_height = LINE * most_lines(titles)
    width = max(LEAST_GRID_WIDTH, PANEL_WIDTH * n_columns)
    height = n_rows * (PANEL_HEIGHT + title_height)
    return (width, height), title_height + ROW_GAP


def outer_labels(i: int, n_panels: int, n_columns: int, xlabel: str, ylabel: str) -> dict[str, str]:
    """The axis labels for panel i of a grid: x only at the foot of a column, and y only at the start of a row."""
    labels = {}
    if i + n_columns >= n_panels:
        labels["xlabel"] = xlabel
    if i % n_columns == 0:
        labels["ylabel"] = ylabel
    return labels


class Canvas:
    """One figure while it is drawn.

    `backend` and `visuals` are the user's arguments, and `known` lists the visuals that this plot has. `heading` holds
    the figure's title, and then the lines of the legend, which goes under the panels. Empty lines are dropped.
    `ranking` names all the models, best first and whether shown or not, so that each has the same colour in every plot.
    """

    def __init__(
        self, backend: str | None, visuals: Visuals, known: Sequence[str], heading: Sequence[str], ranking: list[str]
    ) -> None:
        self.colours = dict(zip(ranking, cycle(COLOURS)))
        self.visuals = dict(visuals or {})
        known = [*known, *_TEXT]
        unknown = [key for key in self.visuals if key not in known]
        if unknown:
            raise ScoreError(f"visuals= has the unknown keys {unknown}. This plot's are {known}.")
        self.backend, self.primitives = _load(backend)
        lines = [line for line in heading if line]
        self.heading = lines[0]
        self.legend = lines[1:]
        self.title_lines = 1  # This counts the lines of the tallest panel title, for which plotly needs a margin.
        # The artists are kept by visual, variable and model, and `finish` hands them to the user.
        self.artists: dict[str, dict[str, dict[str | None, Any]]] = {}

    def open(
        self,
        data: xr.Dataset,
        size: tuple[float, float],
        defaults: dict[str, Any],
        given: dict[str, Any],
        rows: int = 1,
        gap: float = 0,
    ) -> None:
        """Make the figure and its panels for `data`. The panels together take up `size`, a width and a height.

        `defaults` holds the plot's own arguments for PlotCollection, and `given` the user's, which override them. With
        several `rows` of panels, `gap` is the height of the text between two of them, for which plotly makes no room by
        itself.
        """
        from arviz_plots import PlotCollection

        fixed = sorted({"rows", "cols"} & set(given))
        if fixed:
            raise ScoreError(f"{fixed} cannot be set: this plot arranges its own panels.")
        self.legend = wrapped("\n".join(self.legend), int(size[0] / LEGEND_CHARACTER)).splitlines()
        width = size[0]
        height = size[1] + LINE * (len(self.legend) + 5)  # The five lines are for the heading and the axes' text.
        figure = defaults.get("figure_kwargs", {}) | given.get("figure_kwargs", {})
        if "figsize" not in figure and self.backend == "plotly":
            figure |= {"figsize": (PLOTLY_FIGURE_SCALE * width, PLOTLY_FIGURE_SCALE * height), "figsize_units": "dots"}
        elif "figsize" not in figure:
            figure |= {"figsize": (width / 100, height / 100), "figsize_units": "inches"}
        if self.backend == "matplotlib":
            figure.setdefault("layout", "constrained")
        elif rows > 1:
            figure.setdefault("vertical_spacing", min(gap / size[1], MOST_SPACING / rows))
        # `share_y` sets common limits only if the user has not chosen how the y axes are shared.
        self.shares_y = "sharey" not in given.get("figure_kwargs", {})
        arrange = PlotCollection.grid if "rows" in defaults else PlotCollection.wrap
        options = defaults | given | {"figure_kwargs": figure}
        self.collection = arrange(data, backend=self.backend, **options)

    def plain(self, text: str) -> str:
        """The text escaped, so that the backend shows it as typed and reads no markup or mathematics into it."""
        if self.backend == "plotly":
            return html.escape(text, quote=False).replace("$", "&#36;").replace("\n", "<br>")
        parses = import_module("matplotlib").rcParams["text.parse_math"]
        return text.replace("$", r"\$") if parses else text

    def target(self, panel: Panel) -> Any:
        """The backend's own object for a panel, such as a matplotlib Axes."""
        return self.collection.get_target(panel[0], _selection(panel))

    def draw(self, visual: str, primitive: str, panel: Panel, *args: Any, **style: Any) -> None:
        """Draw a visual by calling a primitive on `args`, unless the user has switched that visual off.

        The user's options for the visual override `style`.
        """
        given = self.visuals.get(visual, True)
        if given is False:
            return
        variable, model = panel
        if style.get("color") == MODEL_COLOUR:
            if "color" in self.collection.aes_set:  # The user has mapped the colours through ``aes=``.
                style |= self.collection.get_aes_kwargs(["color"], variable, _selection(panel))
            elif model is not None:
                style["color"] = self.colours[model]
        if primitive == "scatter" and self.backend == "plotly":
            style["size"] *= 2  # Its markers are measured in pixels, and matplotlib's in points.
        style |= _options(given)
        artist = getattr(self.primitives, primitive)(*args, self.target(panel), **style)
        self.artists.setdefault(visual, {}).setdefault(variable, {})[model] = artist

    def write(self, panel: Panel, **texts: str) -> None:
        """Set any of a panel's title, xlabel and ylabel."""
        for visual, text in texts.items():
            self.draw(visual, visual, panel, self.plain(text), size=self.font(10))
        self.title_lines = max(self.title_lines, most_lines([texts.get("title", "")]))
        self.primitives.ticklabel_props(self.target(panel), size=self.font(9))

    def ticks(self, axis: str, panel: Panel, at: Any, labels: Sequence[str], slanted: bool = False) -> None:
        """Put labelled ticks at the positions `at` on a panel's "x" or "y" axis."""
        style: dict[str, Any] = {"rotation": 30} if slanted else {}
        if slanted and self.backend == "matplotlib":
            style |= {"ha": "right", "rotation_mode": "anchor"}
        texts = [self.plain(label) for label in labels]
        getattr(self.primitives, f"{axis}ticks")(list(at), texts, self.target(panel), **style)

    def whole_ticks(self, panel: Panel) -> None:
        """Put the x ticks at whole numbers only, as suits a count. This changes nothing in plotly."""
        if self.backend == "matplotlib":
            self.target(panel).locator_params(axis="x", integer=True, nbins=6, steps=[1, 2, 5, 10])

    def limits(self, axis: str, panel: Panel, low: float, high: float) -> None:
        getattr(self.primitives, f"{axis}lim")((low, high), self.target(panel))

    def share_y(self, panels: Sequence[Panel], limits: tuple[float, float]) -> None:
        """Give the panels one vertical scale, unless the user has set ``sharey``."""
        if not self.shares_y:
            return
        for panel in panels:
            self.limits("y", panel, *limits)

    def extents(self, panels: Sequence[Panel]) -> list[tuple[float, float]]:
        """Each panel's width and height, in the unit of the fonts. The text around the panels must be written first."""
        figure = self._headed_figure()
        targets = [self.target(panel) for panel in panels]
        if self.backend == "matplotlib":
            figure.draw_without_rendering()
            return [tuple(target.get_window_extent().size * POINTS_PER_INCH / figure.dpi) for target in targets]
        # plotly lays the figure out only in the browser, where long tick labels widen the margins. So these estimates
        # allow generous margins.
        width = self.width - PLOTLY_SPARE_WIDTH
        margin = figure.layout.margin
        height = (figure.layout.height or PLOTLY_HEIGHT) - margin.t - margin.b - PLOTLY_SPARE_HEIGHT
        subplots = [figure.get_subplot(target.row, target.col) for target in targets]
        return [(width * np.ptp(own.xaxis.domain), height * np.ptp(own.yaxis.domain)) for own in subplots]

    @property
    def width(self) -> float:
        """The figure's width, in the unit of the fonts."""
        figure = self.collection.get_viz("figure")
        if self.backend == "plotly":
            return figure.layout.width or PLOTLY_WIDTH
        return POINTS_PER_INCH * figure.get_figwidth()

    def hover(self, labels: Sequence[str]) -> dict[str, Any]:
        """The style options that show each point's label under the mouse pointer, which only plotly can do."""
        if self.backend != "plotly":
            return {}
        return {"hovertext": [self.plain(label) for label in labels], "hoverinfo": "y+text"}

    def font(self, points: float) -> float:
        """The backend's font size for a size in points."""
        return PLOTLY_FONT_SCALE * points if self.backend == "plotly" else points

    def _headed_figure(self) -> Any:
        """The backend's figure, with the heading and the legend written on it. A second call adds no second copy."""
        figure = self.collection.get_viz("figure")
        heading_options = self.visuals.get("heading", True)
        has_heading = heading_options is not False
        if has_heading:
            style = {"size": self.font(11)} | _options(heading_options)
            self.primitives.set_figure_title(figure, self.plain(self.heading), **style)
        # Switching the heading off also drops the legend, unless the user asks for that.
        legend_options = self.visuals.get("legend", has_heading)
        if legend_options is not False:
            self._write_legend(figure, _options(legend_options))
        if self.backend == "plotly":
            self._set_plotly_margins(figure)
        return figure

    def _write_legend(self, figure: Any, options: dict[str, Any]) -> None:
        """Write the lines of the legend at the bottom left of the figure."""
        legend = self.plain("\n".join(self.legend))
        if not legend:
            return
        if self.backend == "matplotlib":
            style = {"size": LEGEND_FONT, "color": "0.3", "x": 0.01, "ha": "left"}
            figure.supxlabel(legend, **(style | options))
        elif not any(figure.select_annotations({"name": "legend"})):
            style = {
                "x": 0,
                "y": 0,
                "xref": "paper",
                "yref": "paper",
                "xanchor": "left",
                "yanchor": "top",
                "yshift": -85,  # The legend starts this many pixels under the panels, to clear the text of the x axis.
                "name": "legend",
                "align": "left",
                "showarrow": False,
                "font_size": self.font(LEGEND_FONT),
            }
            figure.add_annotation(text=legend, **(style | options))

    def _set_plotly_margins(self, figure: Any) -> None:
        """Make room for the heading, the panels' titles and the legend, which plotly does not do by itself."""
        # The numbers are in pixels. The bottom margin holds the legend's `yshift` and then its lines.
        margin = {"t": LINE * (1 + self.title_lines) + 45, "r": 30, "b": 90 + LINE * len(self.legend)}
        figure.update_layout(margin=margin, title_yanchor="top")
        figure.update_layout(title_y=1 - 25 / (figure.layout.height or PLOTLY_HEIGHT), modebar_orientation="v")
        figure.update_xaxes(automargin=True, zeroline=False, exponentformat="e")
        figure.update_yaxes(automargin=True, zeroline=False, exponentformat="e")

    def finish(self) -> "PlotCollection":
        """The finished PlotCollection, with each visual's artists in its ``viz``, as in ArviZ's own plots."""
        self._headed_figure()
        collection = self.collection
        models = np.ravel(self.collection.data.get("model", [])).tolist()
        for visual, by_variable in self.artists.items():
            arrays = {variable: _boxed(by_model, models) for variable, by_model in by_variable.items()}
            collection.viz[visual] = xr.DataTree(xr.Dataset(arrays))
        return collection


def _options(given: Mapping[str, Any] | bool) -> dict[str, Any]:
    """The style options in one entry of ``visuals=``, which may also be a plain True or False."""
    return dict(given) if isinstance(given, Mapping) else {}


def _load(backend: str | None) -> tuple[str, Any]:
    """The backend's name, by default ArviZ's setting, and the module of arviz-plots that holds its primitives."""
    advice = 'Install the plotting libraries with pip install "pymc-scores[plots]".'
    if backend is None:
        backend = import_module("arviz_base").rcParams["plot.backend"]
        if backend == "none":
            raise ImportError(f"ArviZ has no plotting backend. {advice}")
    if backend not in ("matplotlib", "plotly"):
        raise ScoreError(f'backend={backend!r} is not supported. Use "matplotlib" or "plotly".')
    try:
        return backend, import_module(f"arviz_plots.backend.{backend}")
    except ImportError as error:
        raise ImportError(f"The {backend} backend needs {error.name}. {advice}") from error


def _selection(panel: Panel) -> dict[str, str]:
    """The coordinates by which a PlotCollection finds this panel."""
    _, model = panel
    return {} if model is None else {"model": model}


def _boxed(by_model: dict[str | None, Any], models: list[str]) -> xr.DataArray:
    """The artists as a DataArray along "model", or as a scalar one if the artist belongs to no model."""
    # The array is filled one entry at a time, since NumPy would try to unpack a plotly trace.
    keys = [None] if None in by_model else models
    artists = np.empty(len(keys), object)
    for i, key in enumerate(keys):
        artists[i] = by_model.get(key)
    if None in by_model:
        return xr.DataArray(artists.reshape(()))
    return xr.DataArray(artists, coords={"model": models}, dims=["model"])
