"""Rows that are the same in all that their log density reads, and so need computing once."""

import numpy as np
import pandas as pd
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_scores.graph.rows import RowGraph, RowTerm


def representatives(graph: RowGraph, term: RowTerm) -> np.ndarray | None:
    """For each row, the first one like it. None if few repeat, or a row's place matters beyond the tables it picks."""
    data = term.observed.data
    if graph.whole or len(graph.terms) > 1 or term.needs_history or term.total is not None:
        return None
    tables = [data]
    for node in (node for node in toposort([term.logp]) if term.rows in node.inputs):
        table = node.inputs[0]
        if isinstance(node.op, AdvancedSubtensor) and node.op.idx_list == (0,) and isinstance(table, Constant):
            tables.append(table.data)
        elif not isinstance(node.op, Shape | Shape_i):
            return None
    kinds = np.zeros(len(data), np.int64)
    for column in (column for table in tables for column in table[: len(data)].reshape(len(data), -1).T):
        kinds = pd.factorize(kinds * len(data) + pd.factorize(column, use_na_sentinel=False)[0])[0]
        if kinds.max() > 0.8 * len(data):
            return None
    return np.unique(kinds, return_index=True)[1][kinds]
