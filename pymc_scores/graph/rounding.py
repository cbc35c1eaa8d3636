"""Keep a sampler away from parameters at which a log density is mostly rounding error.

Densities such as the beta binomial take differences of log Γ. At a concentration of 10¹⁸ each log Γ is so large that
the differences are off by thousands. A draw that landed on such an error would outweigh all the others in an importance
sample. So the log density is made NaN there, which the callers treat as a density of zero.
"""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pymc_scores.graph.operations import dependents, operation

MAX_GAMMALN = 1e12  # at this argument log Γ is about 3 × 10¹³, and its last binary digit is worth 0.004


def without_cancellation(logp: Variable, theta: Variable) -> Variable:
    """The graph `logp`, but NaN wherever the parameters `theta` give log Γ an argument above `MAX_GAMMALN`.

    If no log Γ in it depends on `theta`, the result is the very same graph.
    """
    varying = dependents(logp, theta)
    new: dict[Variable, Variable] = {}
    for node in toposort([logp]):
        inputs = [new.get(v, v) for v in node.inputs]
        outputs = node.outputs if inputs == node.inputs else node.clone_with_new_inputs(inputs).outputs
        if isinstance(operation(node), ps.math.GammaLn) and node.inputs[0] in varying:
            (log_gamma,) = outputs
            nan_if_huge = pt.where(inputs[0] > MAX_GAMMALN, np.nan, 0).astype(log_gamma.dtype)
            outputs = [log_gamma + nan_if_huge]
        new.update(zip(node.outputs, outputs))
    return new.get(logp, logp)
