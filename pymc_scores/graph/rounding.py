"""Keep a log density from being read where it is mostly rounding error."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pymc_scores.graph.operations import dependents, operation

MAX_GAMMALN = 1e12  # log Γ is then about 3 × 10¹³, and its last digit is worth 0.004


def without_cancellation(logp: Variable, theta: Variable) -> Variable:
    """The same graph, but NaN wherever a parameter gives log Γ a huge argument.

    Densities take differences of log Γ. At a concentration of 10¹⁸ these are off by thousands, and a particle that
    lands on such an error would outweigh all the others.
    """
    moving = dependents(logp, theta)
    new: dict[Variable, Variable] = {}
    for node in toposort([logp]):
        inputs = [new.get(v, v) for v in node.inputs]
        outputs = node.outputs if inputs == node.inputs else node.clone_with_new_inputs(inputs).outputs
        if isinstance(operation(node), ps.math.GammaLn) and node.inputs[0] in moving:
            outputs = [outputs[0] + pt.where(inputs[0] > MAX_GAMMALN, np.nan, 0).astype(outputs[0].dtype)]
        new.update(zip(node.outputs, outputs))
    return new.get(logp, logp)
