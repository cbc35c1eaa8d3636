"""A PlotCollection while it is drawn. All that differs between matplotlib and plotly is here."""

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
type Panel = tuple[str, str | None]  # a variable of the plotted data, and a model

NAME_WIDTH = 34  # characters in a line of a model's name
LINE = 18  # the height of a line of text, in hundredths of an inch like all sizes here
COLOURS = (
    "#1f6fb2", "#e07b00", "#1a9473", "#c23b4b", "#8661b8", "#8a5a3c",
    "#d765b0", "#2bb0cf", "#8f9410", "#24357a", "#5e6b73", "#7a1f5c",
)  # fmt: skip
DWARFS = 4  # a model whose range is this many times another's would squash it on one scale
_TEXT = ("heading", "legend", "title", "xlabel", "ylabel")


def wrapped(name: str, width: int = NAME_WIDTH) -> str:
    return "\n".join(textwrap.fill(line, width) for line in name.splitlines())


def around(values: Any, margin: float = 0.05) -> tuple[float, float]:
    """Limits that hold all the finite values."""
    finite = np.asarray(values)[np.isfinite(values)]
    spare = margin * np.ptp(finite) or 1.0
    return finite.min() - spare, finite.max() + spare


def shared_limits(values: Sequence[Any], margin: float = 0.05) -> list[tuple[float, float]]:
    """For each panel's values, the limits that it shares with the panels that neither dwarf it nor are dwarfed."""
    limits = np.array([[reduce(np.append(own, 0)) for reduce in (np.nanmin, np.nanmax)] for own in values])
    spans = np.ptp(limits, axis=1)
    groups = list[list[int]]()
    for i in np.argsort(spans).tolist():
        if not groups or spans[i] > DWARFS * spans[groups[-1][0]]:
            groups.append([])
        groups[-1].append(i)
    found = {i: around(limits[group], margin) for group in groups for i in group}
    return [found[i] for i in range(len(values))]


def most_lines(texts: Sequence[str]) -> int:
    return 1 + max(text.count("\n") for text in texts)


class Canvas:
    """`known` lists the plot's own visuals, and `heading` its title and then the lines of its legend.

    `ranking` names all the models, shown or not, so that each has the same colour in every plot.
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
        self.heading, *self.legend = (line for line in heading if line)
        self.title_lines = 1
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
        """Make the panels, which together take up `size`. The user's options override `defaults`.

        The text between two of the `rows` needs `gap`, which plotly does not find by itself.
        """
        from arviz_plots import PlotCollection

        fixed = sorted({"rows", "cols"} & set(given))
        if fixed:
            raise ScoreError(f"{fixed} cannot be set: this plot arranges its own panels.")
        self.legend = wrapped("\n".join(self.legend), int(size[0] / 7)).splitlines()
        width = size[0]
        height = size[1] + LINE * (len(self.legend) + 5)
        figure = defaults.get("figure_kwargs", {}) | given.get("figure_kwargs", {})
        if "figsize" not in figure and self.backend == "plotly":
            figure |= {"figsize": (1.15 * width, 1.15 * height), "figsize_units": "dots"}
        elif "figsize" not in figure:
            figure |= {"figsize": (width / 100, height / 100), "figsize_units": "inches"}
        if self.backend == "matplotlib":
            figure.setdefault("layout", "constrained")
        elif rows > 1:
            figure.setdefault("vertical_spacing", min(gap / size[1], 0.6 / rows))
        self.shares_y = "sharey" not in given.get("figure_kwargs", {})
        arrange = PlotCollection.grid if "rows" in defaults else PlotCollection.wrap
        self.collection = arrange(data, backend=self.backend, **defaults | given | {"figure_kwargs": figure})

    def plain(self, text: str) -> str:
        """Text that the backend shows as typed, with no markup or mathematics read into it."""
        if self.backend == "plotly":
            return html.escape(text, quote=False).replace("$", "&#36;").replace("\n", "<br>")
        parses = import_module("matplotlib").rcParams["text.parse_math"]
        return text.replace("$", r"\$") if parses else text

    def target(self, panel: Panel) -> Any:
        return self.collection.get_target(panel[0], _selection(panel))

    def draw(self, visual: str, primitive: str, panel: Panel, *args: Any, **style: Any) -> None:
        """Call a primitive of arviz-plots, unless the user has switched this visual off. "C0" is the model's colour."""
        given = self.visuals.get(visual, True)
        if given is False:
            return
        if style.get("color") == "C0" and "color" in self.collection.aes_set:
            style |= self.collection.get_aes_kwargs(["color"], panel[0], _selection(panel))
        elif style.get("color") == "C0" and panel[1] is not None:
            style["color"] = self.colours[panel[1]]
        if primitive == "scatter" and self.backend == "plotly":
            style["size"] *= 2  # its markers are measured in pixels, and matplotlib's in points
        style |= _options(given)
        artist = getattr(self.primitives, primitive)(*args, self.target(panel), **style)
        self.artists.setdefault(visual, {}).setdefault(panel[0], {})[panel[1]] = artist

    def write(self, panel: Panel, **texts: str) -> None:
        """Set any of a panel's title, xlabel and ylabel."""
        for visual, text in texts.items():
            self.draw(visual, visual, panel, self.plain(text), size=self.font(10))
        self.title_lines = max(self.title_lines, most_lines([texts.get("title", "")]))
        self.primitives.ticklabel_props(self.target(panel), size=self.font(9))

    def ticks(self, axis: str, panel: Panel, at: Any, labels: Sequence[str], slanted: bool = False) -> None:
        style: dict[str, Any] = {"rotation": 30} if slanted else {}
        if slanted and self.backend == "matplotlib":
            style |= {"ha": "right", "rotation_mode": "anchor"}
        texts = [self.plain(label) for label in labels]
        getattr(self.primitives, f"{axis}ticks")(list(at), texts, self.target(panel), **style)

    def whole_ticks(self, panel: Panel) -> None:
        """Keep the ticks of a count along x off the fractions."""
        if self.backend == "matplotlib":
            self.target(panel).locator_params(axis="x", integer=True, nbins=6, steps=[1, 2, 5, 10])

    def limits(self, axis: str, panel: Panel, low: float, high: float) -> None:
        getattr(self.primitives, f"{axis}lim")((low, high), self.target(panel))

    def share_y(self, panels: Sequence[Panel], limits: tuple[float, float]) -> None:
        """Give the panels one vertical scale, unless the user has set ``sharey``."""
        for panel in panels if self.shares_y else ():
            self.limits("y", panel, *limits)

    def extents(self, panels: Sequence[Panel]) -> list[tuple[float, float]]:
        """Each panel's width and height in the unit of `font`, once all the text around them is written."""
        figure = self._headed_figure()
        targets = [self.target(panel) for panel in panels]
        if self.backend == "matplotlib":
            figure.draw_without_rendering()
            return [tuple(target.get_window_extent().size * 72 / figure.dpi) for target in targets]
        # Long tick labels widen the margins in the browser, so these are on the small side.
        width = self.width - 140
        height = (figure.layout.height or 450) - figure.layout.margin.t - figure.layout.margin.b - 70
        subplots = [figure.get_subplot(target.row, target.col) for target in targets]
        return [(width * np.ptp(own.xaxis.domain), height * np.ptp(own.yaxis.domain)) for own in subplots]

    @property
    def width(self) -> float:
        """The figure's, in the unit of `font`."""
        figure = self.collection.get_viz("figure")
        return figure.layout.width or 700 if self.backend == "plotly" else 72 * figure.get_figwidth()

    def hover(self, labels: Sequence[str]) -> dict[str, Any]:
        """The options that name each point under the pointer."""
        if self.backend != "plotly":
            return {}
        return {"hovertext": [self.plain(label) for label in labels], "hoverinfo": "y+text"}

    def font(self, points: float) -> float:
        return 1.3 * points if self.backend == "plotly" else points

    def _headed_figure(self) -> Any:
        figure = self.collection.get_viz("figure")
        style = {"size": self.font(11)}
        given = self.visuals.get("heading", True)
        if given is not False:
            self.primitives.set_figure_title(figure, self.plain(self.heading), **style | _options(given))
        given = self.visuals.get("legend", given is not False)
        legend = self.plain("\n".join(self.legend))
        if given is not False and legend and self.backend == "matplotlib":
            figure.supxlabel(legend, **{"size": 8.5, "color": "0.3", "x": 0.01, "ha": "left"} | _options(given))
        elif given is not False and legend and not any(figure.select_annotations({"name": "legend"})):
            place = {
                "x": 0,
                "y": 0,
                "xref": "paper",
                "yref": "paper",
                "xanchor": "left",
                "yanchor": "top",
                "yshift": -85,
            }
            look = {"name": "legend", "align": "left", "showarrow": False, "font_size": self.font(8.5)}
            figure.add_annotation(text=legend, **place | look | _options(given))
        if self.backend == "plotly":  # it makes no room for titles by itself
            margin = {"t": LINE * (1 + self.title_lines) + 45, "r": 30, "b": 90 + LINE * len(self.legend)}
            figure.update_layout(margin=margin, title_yanchor="top")
            figure.update_layout(title_y=1 - 25 / (figure.layout.height or 450), modebar_orientation="v")
            figure.update_xaxes(automargin=True, zeroline=False, exponentformat="e")
            figure.update_yaxes(automargin=True, zeroline=False, exponentformat="e")
        return figure

    def finish(self) -> "PlotCollection":
        self._headed_figure()
        collection = self.collection
        models = np.ravel(self.collection.data.get("model", [])).tolist()
        for visual, by_variable in self.artists.items():
            arrays = {variable: _boxed(by_model, models) for variable, by_model in by_variable.items()}
            collection.viz[visual] = xr.DataTree(xr.Dataset(arrays))
        return collection


def _options(given: Mapping[str, Any] | bool) -> dict[str, Any]:
    return dict(given) if isinstance(given, Mapping) else {}


def _load(backend: str | None) -> tuple[str, Any]:
    advice = 'Install the plotting libraries with pip install "pymc-scores[plots]".'
    if backend is None and (backend := import_module("arviz_base").rcParams["plot.backend"]) == "none":
        raise ImportError(f"ArviZ has no plotting backend. {advice}")
    if backend not in ("matplotlib", "plotly"):
        raise ScoreError(f'backend={backend!r} is not supported. Use "matplotlib" or "plotly".')
    try:
        return backend, import_module(f"arviz_plots.backend.{backend}")
    except ImportError as error:
        raise ImportError(f"The {backend} backend needs {error.name}. {advice}") from error


def _selection(panel: Panel) -> dict[str, str]:
    return {} if panel[1] is None else {"model": panel[1]}


def _boxed(by_model: dict[str | None, Any], models: list[str]) -> xr.DataArray:
    # Filled one by one, since NumPy would try to unpack a plotly trace.
    keys = [None] if None in by_model else models
    artists = np.empty(len(keys), object)
    for i, key in enumerate(keys):
        artists[i] = by_model.get(key)
    if None in by_model:
        return xr.DataArray(artists.reshape(()))
    return xr.DataArray(artists, {"model": models}, ["model"])
