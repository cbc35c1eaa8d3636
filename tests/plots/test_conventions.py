"""What all the plots have in common."""

import subprocess
import sys

import arviz_base
import arviz_plots
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import pymc_scores as pms

COMPARING = [pms.plot_compare, pms.plot_score_path, pms.plot_pointwise]
NAMES = [
    "_level",
    "<b>line</b> &amp;",
    "$x^2$",
    r"\$ and $\nonsense{$",
    ("t", 5),
    6,
    "a/b",
    "word " * 15 + "end",
]


@pytest.mark.parametrize("plot", COMPARING)
def test_eight_awkward_names_stay_text(polynomials, read, backend, plot):
    pc = plot(polynomials(NAMES), backend=backend)
    assert isinstance(pc, arviz_plots.PlotCollection)
    seen = " | ".join(read.texts(pc))
    assert [name for name in NAMES if str(name) not in seen] == []
    assert ("lower is better" in seen) == (plot is pms.plot_compare) != ("Above zero favours" in seen)


@pytest.mark.parametrize("plot", [*COMPARING, pms.plot_diagnostics])
def test_only_a_dict_of_results_is_taken(polynomials, plot):
    results = polynomials()
    for wrong in ({}, pms.compare(results), results["line"], {"a": 1.0}):
        with pytest.raises(pms.ScoreError, match="score_models"):
            plot(wrong)


@pytest.fixture
def twelve(made_up):
    """The worst comes first, and each has diagnostics of its own size."""

    def diagnostics(k):
        by_step = {name: ("step", np.linspace(0, k + 1, 10)) for name in ("ess", "moves", "pareto_k")}
        return xr.Dataset(by_step, {"step": range(2, 12)})

    return {f"m{k}": made_up(3 * k, diagnostics=diagnostics(k)) for k in reversed(range(12))}


def test_one_order_colour_and_numbering_in_all_four(twelve, read, backend):
    three, ranking = {name: twelve[name] for name in ("m2", "m0", "m1")}, ["m0", "m1", "m2"]
    plots = {
        "error_bar": pms.plot_compare(three, backend=backend),
        "path": pms.plot_score_path(three, reference="m1", backend=backend),
        "points": pms.plot_pointwise(three, backend=backend),
        "values": pms.plot_diagnostics(three, backend=backend),
    }
    colours = {name: read.colour(plots["error_bar"], "error_bar", name) for name in ranking}
    for visual, pc in plots.items():
        shown = pc.data.model.values.tolist()
        assert shown == sorted(shown)
        assert [read.colour(pc, visual, name) for name in shown] == [colours[name] for name in shown]
    for visual in ("path", "points", "values"):  # the rows are in their own order, so a row is a step
        assert list(read.xy(plots[visual], visual, "m2")[0, -10:]) == list(range(2, 12))


def test_twelve_models_have_twelve_colours(twelve, read):
    pc = pms.plot_compare(twelve)
    assert len({read.colour(pc, "error_bar", name) for name in twelve}) == 12


@pytest.mark.parametrize("plot", [pms.plot_score_path, pms.plot_pointwise, pms.plot_diagnostics])
def test_panels_share_a_scale_unless_told_not_to(twelve, read, backend, plot):
    three = {name: twelve[name] for name in ("m0", "m1", "m2")}
    shared, free = (plot(three, backend=backend, figure_kwargs=options) for options in ({}, {"sharey": False}))
    assert read.limits(shared, "y", "m1") == read.limits(shared, "y", "m2") != read.limits(free, "y", "m1")


def test_a_hopeless_model_squashes_no_other(twelve, made_up, read, backend):
    two = {name: twelve[name] for name in ("m0", "m1")}
    for plot, axis in ((pms.plot_compare, "x"), (pms.plot_score_path, "y"), (pms.plot_pointwise, "y")):
        alone, beside = (plot(results, backend=backend) for results in (two, two | {"far": made_up(900)}))
        assert np.ptp(read.limits(beside, axis, "m1")) < 1.25 * np.ptp(read.limits(alone, axis, "m1"))
    assert any("→" in text for text in read.texts(pms.plot_compare(two | {"far": made_up(900)}, backend=backend)))


def test_a_title_has_one_line_and_a_path_follows_the_years(made_up, read):
    years = [xr.DataArray(np.zeros(12), {"year": np.arange(1990, 2002)}, name="y")]
    pc = pms.plot_score_path({k: made_up(k, years) for k in range(2)}, backend="matplotlib")
    assert "\n" not in pc.get_viz("figure").get_suptitle() and "Above zero" in pc.get_viz("figure").get_supxlabel()
    assert "year" in read.texts(pc) and list(read.xy(pc, "path", 1)[0]) == list(range(1991, 2002))


def test_visuals_and_collection_options(polynomials, read):
    visuals = {"path": {"width": 4}, "ref_line": False, "heading": False}
    options = {"aes": {"color": ["model"]}, "color": ["red", "green"], "figure_kwargs": {"figsize": (4, 5)}}
    pc = pms.plot_score_path(polynomials(), backend="matplotlib", visuals=visuals, col_wrap=1, **options)
    figure = pc.get_viz("figure")
    assert [[(line.get_color(), line.get_linewidth()) for line in ax.lines] for ax in figure.axes] == [
        [("red", 4)],
        [("green", 4)],
    ]
    assert (tuple(figure.get_size_inches()), figure.get_suptitle()) == ((4, 5), "")
    assert figure.axes[0].get_gridspec().get_geometry() == (2, 1)


def test_the_default_backend_is_that_of_arviz(polynomials):
    with arviz_base.rc_context({"plot.backend": "plotly"}):
        assert pms.plot_compare(polynomials()).backend == "plotly"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "ggplot"}, "not supported"),
        ({"visuals": {"x": {}}}, "unknown keys"),
        ({"cols": []}, "own"),
    ],
)
def test_bad_options_leave_no_figure(polynomials, options, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.plot_compare(polynomials(), **options)
    assert not plt.get_fignums()


@pytest.mark.exhaustive
def test_the_package_works_without_plotting_libraries():
    script = """
import sys
sys.modules.update(matplotlib=None, plotly=None)
import numpy as np, pymc_scores as pms
assert "arviz_plots" not in sys.modules
result = pms.exact.linear_score(np.ones((30, 1)), np.sin(np.arange(30)))
for backend in (None, "matplotlib", "plotly"):
    try:
        pms.plot_score_path({"a": result}, backend=backend)
    except ImportError as error:
        print(error)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.count("pymc-scores[plots]") == 3, run.stdout + run.stderr
