"""Results to plot, and a way to read the marks back from either backend."""

import html
import warnings
from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import pymc_scores as pms
from pymc_scores.results.score import Scored, build_result
from pymc_scores.results.terms import Terms

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def short_data_and_closed_figures():
    # The data here are short, and the tables that the marks are checked against say so.
    warnings.filterwarnings("ignore", r"A few steps decide|Only \d+ steps", pms.ScoreWarning)
    yield
    plt.close("all")


@pytest.fixture(params=["matplotlib", "plotly"])
def backend(request):
    return request.param


@pytest.fixture
def polynomials():
    """Exact results, each with its own default start."""

    def score(names=("level", "line", "curve"), **options):
        x, noise = np.random.default_rng(0).normal(size=(2, 60))
        return {n: pms.exact.linear_score(np.vander(x, k + 1), x + noise, **options) for k, n in enumerate(names)}

    return score


@pytest.fixture
def made_up():
    """A sampled result with random terms. A NaN in a layout is a missing value; a row is a step."""

    def build(seed, layouts=None, *, orders=1, start=2, rule="hyvarinen", kind="prequential", **options):
        layouts = layouts or [xr.DataArray(np.zeros(12), dims="row", name="y")]
        scored, rows = [], []
        for layout in layouts:
            present = np.flatnonzero(layout.notnull())
            scored.append(Scored(layout, present, np.arange(len(present), dtype=float), rule))
            rows.append(present // (layout.size // len(layout)))
        shared, length = np.random.default_rng(0), len(layouts[0])
        order = np.array([shared.permutation(length) if orders > 1 else np.arange(length) for _ in range(orders)])
        steps, rng = np.argsort(order)[:, np.concatenate(rows)], np.random.default_rng(seed)
        values = rng.normal(seed, 1, (orders, 1, steps.shape[1])) + rng.normal(0, 0.2, (orders, 8, steps.shape[1]))
        return build_result(kind, scored, Terms(values, steps, start), order, shuffled=orders > 1, **options)

    return build


def _artist(pc, visual, model, variable=None):
    group = pc.viz[visual].dataset
    return group[variable or next(iter(group))].sel(model=str(model)).item()


def _xy(pc, visual, model, variable=None):
    artist = _artist(pc, visual, model, variable)
    if pc.backend == "plotly":
        points = np.column_stack([artist.x, artist.y]).astype(float)
        return points[~np.isnan(points[:, 0])].T
    if hasattr(artist, "get_xydata"):
        return artist.get_xydata().T
    if hasattr(artist, "get_segments"):
        return np.vstack(artist.get_segments()).T
    return np.asarray(artist.get_offsets()).T


def _band(pc, visual, model):
    """x, and the lower and upper edge there."""
    artist = _artist(pc, visual, model)
    if pc.backend == "plotly":
        traces = pc.get_viz("figure").data
        upper = next(i for i, t in enumerate(traces) if t.fill and np.array_equal(t.y, artist.y))
        return np.asarray(artist.x), np.asarray(traces[upper - 1].y), np.asarray(artist.y)
    x, y = artist.get_paths()[0].vertices.T
    return np.unique(x), *np.array([(y[x == at].min(), y[x == at].max()) for at in np.unique(x)]).T


def _texts(pc):
    """What a reader sees. Fails if the backend would find markup or mathematics in it."""
    figure = pc.get_viz("figure")
    if pc.backend == "matplotlib":
        figure.canvas.draw()
        parsed = [text._preprocess_math(text.get_text()) for text in figure.findobj(plt.Text)]
        assert not any(is_math for _, is_math in parsed)
        return [text.replace("\n", " ") for text, _ in parsed]
    raw = [figure.layout.title.text or "", *(note.text for note in figure.layout.annotations)]
    for axis in [*figure.select_xaxes(), *figure.select_yaxes()]:
        raw += [axis.title.text or "", *(axis.ticktext or ())]
    for trace in figure.data:
        raw += [*(() if trace.text is None else trace.text), *(trace.hovertext or ())]
    raw = [text.replace("<br>", " ") for text in raw]
    assert not any(set(text) & set("<$") for text in raw)
    return [html.unescape(text) for text in raw]


def _colour(pc, visual, model):
    artist = _artist(pc, visual, model)
    if pc.backend == "plotly":
        return artist.line.color or artist.marker.line.color
    return matplotlib.colors.to_hex(artist.get_color() if hasattr(artist, "get_color") else artist.get_edgecolor()[0])


def _limits(pc, axis, model, variable=None):
    target = pc.get_target(variable or next(iter(pc.data)), {"model": str(model)})
    if pc.backend == "plotly":
        return getattr(pc.get_viz("figure").get_subplot(target.row, target.col), f"{axis}axis").range
    return getattr(target, f"get_{axis}lim")()


@pytest.fixture
def selection():
    x, noise, other = np.random.default_rng(0).normal(size=(3, 60))
    designs = {"level": x**0, "plane": np.c_[x**0, x, other], "line": np.c_[x**0, x]}
    return pms.exact.select(designs, x + noise / 2, random_seed=1)


@pytest.fixture
def read():
    return SimpleNamespace(artist=_artist, xy=_xy, band=_band, texts=_texts, colour=_colour, limits=_limits)
