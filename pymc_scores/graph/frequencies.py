"""Frequency weights: a whole number that multiplies each row's log density, and so repeats the row."""

from dataclasses import replace

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs

from pymc_scores.backend.compiled import evaluate
from pymc_scores.errors import ScoreError
from pymc_scores.graph.factors import Factors, Observed
from pymc_scores.graph.operations import operation


def frequencies_of(factors: Factors) -> tuple[list[Observed], dict[str, np.ndarray]]:
    """The variables that have weights, each without them, and their weights by name."""
    unweighted = []
    frequencies = {}
    for o in factors.observed:
        product = o.logp.owner
        if o.support.declared or product is None or not isinstance(operation(product), ps.Mul):
            continue
        fixed = [v for v in product.inputs if all(isinstance(root, Constant) for root in graph_inputs([v]))]
        # A scalar constant, such as the −½ of a Normal, belongs to the density.
        weights = [v for v in fixed if v.type.shape[:1] != (1,) and v.ndim]
        if not weights or len(fixed) == len(product.inputs):
            continue
        counts = np.broadcast_to(np.prod(np.broadcast_arrays(*evaluate(weights)), axis=0), o.data.shape[: o.logp.ndim])
        if (counts < 0).any():  # then the factor is a part of the density
            continue
        if (counts % 1 != 0).any():
            raise ScoreError(
                f"The weights of '{o.name}' are not whole numbers, so they count no observations. If they are "
                "precisions, put them in the scale of the likelihood. Survey weights have no Bayes factor."
            )
        rest = [v for v in product.inputs if v not in weights]
        unweighted.append(replace(o, logp=pt.mul(*rest) if len(rest) > 1 else rest[0]))
        frequencies[o.name] = counts.astype(int)
    return unweighted, frequencies
