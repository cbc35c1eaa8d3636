"""Find out whether a model predicts a row of the data from the responses of other rows.

In ``pm.Normal("y", rho * y[:-1], sigma, observed=y[1:])`` the rows look independent to PyMC, but a predictor holds
earlier responses: it is a lag. Scores that predict the rows one after another must then keep them in the order of time,
or a response would be seen as a predictor before it is predicted.

A lag in a constant array is recognised by its values (`with_lags_marked`). One that is computed from the response's own
``pm.Data`` shows in the graph (`reads_own_rows`).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.elemwise import CAReduce

from pymc_scores.graph.factors import Observed
from pymc_scores.graph.operations import predictors, read_inputs
from pymc_scores.protocol.lags import lag_order


def with_lags_marked(observed: Sequence[Observed]) -> list[Observed]:
    """The observed variables, with the order that their rows must keep recorded on those that have a lag.

    The lag may be of another variable's response, as in a vector autoregression that is written series by series.
    """
    return [_marked(variable, observed) for variable in observed]


def _marked(variable: Observed, all_observed: Sequence[Observed]) -> Observed:
    """The variable, marked if one of its constant predictors is a lag of any of the responses.

    One series whose rows run from the oldest to the newest gets `in_time_order`. A panel of several series, or a series
    in another order, gets a `precedence`, which says which row must follow which.
    """
    n = len(variable.data)
    tables = predictors([variable.logp], n)  # These are the graph's constant vectors and matrices that have n rows.
    if not tables:
        return variable
    responses = [other.data.reshape(n, -1) for other in all_observed if len(other.data) == n]
    # The result is None if no column of the tables holds the responses of other rows.
    precedence = lag_order(np.column_stack(tables), np.column_stack(responses))
    if precedence is None or variable.in_time_order:
        return variable
    # A matrix with missing values is held as a flat vector, whose entries are not rows that could be reordered.
    # `variable.rows` gives the row of the user's array that each entry comes from, so it then has repeats.
    is_flattened = len(np.unique(variable.rows)) != n
    if is_flattened or (not precedence.is_panel and precedence.allows(np.arange(n))):
        return replace(variable, in_time_order=True)
    # The precedence covers only the rows that have data, and `among` extends it to the missing ones.
    return replace(variable, precedence=precedence.among(variable.rows, variable.n_rows))


def reads_own_rows(rv: Variable, held: Variable, model: BaseModel) -> bool:
    """Whether the parameters of the observed variable `rv` depend on single rows of its own ``pm.Data``.

    `held` is the graph that was passed as ``observed=``. Using only the shape of those data, or a summary of all their
    rows such as the mean, does not count.
    """
    # The set begins with the pm.Data, and gains each array that is computed from their values without summing up rows.
    carrying_rows = {v for v in graph_inputs([held]) if v in model.data_vars}
    if not carrying_rows:
        return False
    for node in toposort(rv.owner.inputs, blockers=model.basic_RVs):
        is_summary = isinstance(node.op, CAReduce) and (node.op.axis is None or 0 in node.op.axis)
        if not is_summary and not carrying_rows.isdisjoint(read_inputs(node)):
            carrying_rows.update(v for v in node.outputs if getattr(v.type, "ndim", 0) > 0)
    return not carrying_rows.isdisjoint(rv.owner.inputs)
