"""Recognise frequency weights in a hand-written likelihood.

A user whose rows each stand for several observations may write the log likelihood as ``counts * pm.logp(dist, y)``.
The number of observations is then the sum of the counts, and not the number of rows. This file splits such a product
into the counts and the log density of one observation.
"""

from dataclasses import replace

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_scores.backend.compiled import evaluate
from pymc_scores.errors import ScoreError
from pymc_scores.graph.factors import Factors, Observed
from pymc_scores.graph.operations import operation


def frequencies_of(factors: Factors) -> tuple[list[Observed], dict[str, np.ndarray]]:
    """The observed variables that have weights, each with its unweighted log density, and their weights by name.

    A weight is a constant array, with an entry for each row, that multiplies the whole log density. Weights that are
    not whole numbers are refused. `factors` holds the model's log densities, as PyTensor graphs.
    """
    unweighted = []
    frequencies = {}
    for observed in factors.observed:
        product = observed.logp.owner
        is_hand_written = not observed.support.declared  # Its sample space is then only a guess.
        if not is_hand_written or product is None or not isinstance(operation(product), ps.Mul):
            continue
        constants = [v for v in product.inputs if _is_constant(v)]
        # A constant that is the same for all rows, such as the −½ of a Normal, belongs to the density.
        weights = [v for v in constants if v.ndim > 0 and v.type.shape[0] != 1]
        if not weights or len(constants) == len(product.inputs):
            continue
        combined = np.prod(np.broadcast_arrays(*evaluate(weights)), axis=0)
        counts = np.broadcast_to(combined, observed.data.shape[: observed.logp.ndim])
        if (counts < 0).any():  # A negative factor counts nothing, so it must be a part of the density.
            continue
        if (counts % 1 != 0).any():
            raise ScoreError(
                f"The weights of '{observed.name}' are not whole numbers, so they count no observations. If they are "
                "precisions, put them in the scale of the likelihood. Survey weights have no Bayes factor."
            )
        rest = [v for v in product.inputs if v not in weights]
        unweighted.append(replace(observed, logp=pt.mul(*rest) if len(rest) > 1 else rest[0]))
        frequencies[observed.name] = counts.astype(int)
    return unweighted, frequencies


def _is_constant(var: Variable) -> bool:
    """Whether a graph depends on neither the parameters nor the response."""
    return all(isinstance(root, Constant) for root in graph_inputs([var]))
