"""Whether a model predicts a row from the responses of earlier rows, however it is written."""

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
    """A lag may be of another variable's response, as in a vector autoregression that is written series by series."""

    def marked(o: Observed) -> Observed:
        n = len(o.data)
        tables = predictors([o.logp], n)
        responses = [other.data.reshape(n, -1) for other in observed if len(other.data) == n]
        found = lag_order(np.column_stack(tables), np.column_stack(responses)) if tables else None
        if found is None or o.in_time_order:
            return o
        # The values of a matrix with gaps come one by one, and are no rows that could be reordered.
        is_by_rows = len(np.unique(o.rows)) == n
        if not is_by_rows or (not found.is_panel and found.allows(np.arange(n))):
            return replace(o, in_time_order=True)
        return replace(o, precedence=found.among(o.rows, o.n_rows))

    return [marked(o) for o in observed]


def reads_own_rows(rv: Variable, held: Variable, model: BaseModel) -> bool:
    """Whether the distribution's parameters read rows of the response's pm.Data. Its shape or its mean is no row."""
    rows = {v for v in graph_inputs([held]) if v in model.data_vars}
    for node in toposort(rv.owner.inputs, blockers=model.basic_RVs) if rows else ():
        is_summary = isinstance(node.op, CAReduce) and (node.op.axis is None or 0 in node.op.axis)
        if not is_summary and not rows.isdisjoint(read_inputs(node)):
            rows.update(v for v in node.outputs if getattr(v.type, "ndim", 0))
    return not rows.isdisjoint(rv.owner.inputs)
