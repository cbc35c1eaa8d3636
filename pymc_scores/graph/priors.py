"""The log prior of each variable, as a function of the parameters.

Its posterior means show how much the prior matters.
"""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs

from pymc_scores.backend.compiled import compile_function, evaluate
from pymc_scores.backend.graphs import vectorised
from pymc_scores.graph.factors import Factors, Parameter, ParameterVector
from pymc_scores.graph.families import family, parameters
from pymc_scores.graph.operations import depends_on, operation

FAR = np.array([24.0, 27.0, 30.0])  # on a log scale, where every usual density is in its tail
SAME_SLOPE = 1e-3
EDGE_POWER = 8  # the higher it is, the nearer to its ends a Uniform prior is judged


class LogPriors:
    """One column for each variable that is no latent, and for each Potential that is taken as a prior.

    A factor such as 1/σ has no width, so it is left out. That is all of Jeffreys's prior, nearly all of a
    Gamma(0.001, 0.001), and the normaliser of a N(0, 10σ). It holds no graph, and can be sent to another process.
    """

    def __init__(self, factors: Factors, vector: ParameterVector) -> None:
        variables = [p for p in factors.parameters if p.role != "latent" and p.initial.dtype.kind == "f"]
        self.names = [*(p.name for p in variables), *factors.potential_names]
        self.unlabelled = factors.unlabelled_potentials
        terms = [*map(_log_prior, variables), *factors.potentials[: len(factors.potential_names)]]
        self.are_flat = not depends_on(terms, *(p.value for p in factors.parameters))
        if self.are_flat:
            return
        data = {o.value: pt.constant(o.data) for o in factors.observed}
        (stacked,) = vector.bind([pt.stack([term.astype("float64") for term in terms])])
        batch = pt.tensor(shape=(None, vector.size), dtype="float64")
        outputs = vectorised([clone_replace(stacked, data)], {vector.theta: batch})
        self._function = compile_function([batch, vector.as_written], outputs, stable=True)
        self._powers = self._power_laws(vector)

    def __call__(self, theta: np.ndarray, as_written: np.ndarray) -> np.ndarray:
        """With shape (points, names)."""
        if self.are_flat:
            return np.zeros((len(theta), len(self.names)))
        with np.errstate(all="ignore"):
            return self._function(theta, as_written)[0] - theta @ self._powers

    def means(self, theta: np.ndarray, weights: np.ndarray, as_written: np.ndarray) -> np.ndarray:
        is_counted = weights > 0
        return weights[is_counted] @ self(theta[is_counted], as_written)

    def _power_laws(self, vector: ParameterVector) -> np.ndarray:
        """The slope of each log prior in the log of each scale, where that scale goes to zero or else to infinity."""
        sizes = [p.size for p in vector.parameters]
        owners = np.repeat([p.name for p in vector.parameters], sizes)
        is_logged = np.repeat([_is_logged(p) for p in vector.parameters], sizes)
        # A flat scalar may be the log of a scale. It is one for the priors that are a power law on one side only.
        may_be_log = np.repeat([family(p.dist) == "Flat" and p.size == 1 for p in vector.parameters], sizes)
        powers = np.zeros((vector.size, len(self.names)))
        for j in np.flatnonzero((is_logged | may_be_log) & (vector.roles != "latent")).tolist():
            below, above = (self._tail_slopes(vector, j, sign) for sign in (-1, 1))
            slopes = np.where(np.isnan(below), above, below)
            if is_logged[j]:
                # A LogNormal has no such tail, and its width is that on the log scale.
                powers[j] = np.where(np.isnan(slopes) & (np.array(self.names) == owners[j]), -1, np.nan_to_num(slopes))
            else:
                powers[j] = np.where(np.isnan(below) != np.isnan(above), slopes, 0)
        return powers

    def _tail_slopes(self, vector: ParameterVector, coordinate: int, sign: int) -> np.ndarray:
        """NaN for the priors that are not straight in that tail."""
        points = np.tile(vector.probes[0], (len(FAR), 1))
        points[:, coordinate] += sign * FAR
        with np.errstate(all="ignore"):
            (levels,) = self._function(points, np.ones(vector.size, bool))
            inner, outer = np.diff(levels, axis=0) / np.diff(sign * FAR)[:, None]
            return np.where(np.abs(outer - inner) < SAME_SLOPE, outer, np.nan)


def _is_logged(p: Parameter) -> bool:
    return p.backward.owner is not None and isinstance(operation(p.backward.owner), ps.Exp)


def _log_prior(p: Parameter) -> Variable:
    """A Uniform is level up to its ends, so a steep power of the distance to its middle stands in for those.

    Like the log of a Normal density, that has the mean −½ under the prior itself, and 0 where the data keep away from
    the ends. A range within ±1 is that of a probability or a correlation, which cannot be widened.
    """
    bounds = parameters(p.dist) if family(p.dist) == "Uniform" else []
    if not bounds or not all(isinstance(root, Constant) for root in graph_inputs(bounds)):
        return p.logp
    lower, upper = evaluate(bounds)
    if max(np.abs(lower).max(), np.abs(upper).max()) <= 1:
        return p.logp
    middle = np.where(lower == 0, 0, (lower + upper) / 2)
    distance = (p.value - middle) / (upper - middle)
    return -(EDGE_POWER + 1) / 2 * (distance**EDGE_POWER).sum()
