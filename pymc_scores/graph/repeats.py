"""Find the rows of the data that repeat each other, so that their log density is computed only once.

In a Poisson regression on one factor with three levels, thousands of rows may hold only a few dozen different pairs of
level and count. Two rows have the same log density for all parameters if they have the same response, and the same
entries in every constant array (such as a predictor) that the log density looks up by row.
"""

import numpy as np
import pandas as pd
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_scores.graph.rows import RowGraph, RowTerm

MOST_DISTINCT = 0.8  # if a larger share of the rows is distinct, merging the rest would save too little


def representatives(graph: RowGraph, term: RowTerm) -> np.ndarray | None:
    """For each row of one observed variable, the index of the first row that is identical to it.

    `term` holds that variable's log density as a graph of the indices `term.rows`, and `graph` is the whole model. The
    result is None if few rows repeat, if the model has other observed variables, or if the log density of a row may
    depend on other rows or on its own index.
    """
    # A model is `whole` if its rows can only be evaluated all at once, and a term `needs_history` if each row is
    # conditioned on earlier ones. A term has a `total` if its sum over the rows has a cheaper graph of its own.
    if graph.whole or len(graph.terms) > 1 or term.needs_history or term.total is not None:
        return None
    tables = _tables_read_by_row(term)
    if tables is None:
        return None
    n = len(term.observed.data)
    # Rows have the same kind if they agree in all the columns so far. Each further column splits the kinds.
    kinds = np.zeros(n, np.int64)
    for table in [term.observed.data, *tables]:
        for column in table[:n].reshape(n, -1).T:
            codes, _ = pd.factorize(column, use_na_sentinel=False)
            kinds, _ = pd.factorize(kinds * n + codes)  # The codes are below n, so each pair gives its own number.
            if kinds.max() > MOST_DISTINCT * n:
                return None
    _, first_of_kind = np.unique(kinds, return_index=True)
    return first_of_kind[kinds]


def _tables_read_by_row(term: RowTerm) -> list[np.ndarray] | None:
    """The constant arrays that the log density reads as ``table[rows]``.

    It is None if the indices are put to any other use than that, or than counting them.
    """
    tables = []
    for node in toposort([term.logp]):
        if term.rows not in node.inputs:
            continue
        table = node.inputs[0]
        indexes_first_axis = isinstance(node.op, AdvancedSubtensor) and node.op.idx_list == (0,)
        if indexes_first_axis and isinstance(table, Constant):
            tables.append(table.data)
        elif not isinstance(node.op, Shape | Shape_i):
            return None
    return tables
