"""What all the plots have in common."""

import subprocess
import sys

import arviz_base
import arviz_plots
import matplotlib.pyplot as plt
import pytest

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
    assert "lower is better" in seen


@pytest.mark.parametrize("plot", [*COMPARING, pms.plot_diagnostics])
def test_only_a_dict_of_results_is_taken(polynomials, plot):
    results = polynomials()
    for wrong in ({}, pms.compare(results), results["line"], {"a": 1.0}):
        with pytest.raises(pms.ScoreError, match="score_models"):
            plot(wrong)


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
