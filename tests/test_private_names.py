"""Each private name of PyMC, PyTensor and Bambi that the package relies on."""

import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pytensor.graph.traversal import ancestors

import pymc_scores as pms


def test_private_imports_stay_in_their_places():
    package = Path(pms.__file__).parent
    found = {
        (path.relative_to(package).as_posix(), alias.name)
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.name.startswith("_")
    }
    assert found == {
        ("backend/graphs.py", "_vectorize_node"),
        ("graph/probing.py", "_default_transform"),
        ("graph/reading.py", "_default_transform"),
        ("workers/pool.py", "_initialize_multiprocessing_context"),
    }


def test_a_model_keeps_its_coords_where_a_copy_writes_them():
    model = pm.Model(coords={"row": [3, 4]})
    assert model._coords == model.coords == {"row": (3, 4)} and model._dim_lengths.keys() == {"row"}


@pytest.mark.parametrize("function, helper", [(pm.logcdf, "_logcdf_helper"), (pm.logccdf, "_logccdf_helper")])
def test_a_cdf_leaves_its_helper_in_the_trace(function, helper):
    graph = function(pm.Logistic.dist(), 1.0)
    assert helper in {frame[2] for v in ancestors([graph]) for trace in getattr(v.tag, "trace", ()) for frame in trace}


def test_bambi_can_centre_an_intercept_again():
    model = pytest.importorskip("bambi").Model("y ~ x", pd.DataFrame({"x": np.arange(4.0), "y": np.arange(4.0) ** 2}))
    assert callable(model._re_center_intercept)
