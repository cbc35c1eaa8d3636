"""Compute the log prior of each variable separately, to measure how much each prior sways a Bayes factor.

Widening a Normal prior changes the log marginal likelihood by an amount that follows, to first order, from the
posterior mean of the log prior. The callers compare such means between two posteriors, and tell the user which prior
matters. This file gives them the log priors, adjusted in two ways so that only the width of a prior counts:

- A power of a scale parameter, such as 1/σ, looks the same in any units. It has no width, so it is divided out. That
  removes all of Jeffreys's prior, nearly all of a Gamma(0.001, 0.001), and the normaliser of a N(0, 10σ).
- A Uniform prior has a width although its log density is constant. A steep, smooth wall stands in for its ends.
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

FAR = np.array([24.0, 27.0, 30.0])  # distances on a log scale at which every usual density is in its tail
SAME_SLOPE = 1e-3  # a tail is straight if its two slopes between those points differ by less than this
EDGE_POWER = 8  # the steepness of the wall of a Uniform prior: the higher it is, the nearer to the ends the wall rises


class LogPriors:
    """The adjusted log priors of a model, as a compiled function that can be sent to another process.

    There is one for each continuous variable other than the latents (group effects and the like), and one for each
    Potential that is a prior. `names` lists them, and `unlabelled` lists the Potentials that were taken for priors
    without the user's saying so. `are_flat` says that none of the log priors depends on the parameters.

    `factors` is the package's copy of the model. `vector` lays its free variables end to end in one symbolic vector,
    `vector.theta`, and `vector.bind` rewrites graphs of the variables as graphs of that.

    In the methods, `theta` holds unconstrained parameter vectors in its rows. `as_written` marks the coordinates that
    are not switched between the centred and non-centred forms of a hierarchy.
    """

    def __init__(self, factors: Factors, vector: ParameterVector) -> None:
        variables = [p for p in factors.parameters if p.role != "latent" and p.initial.dtype.kind == "f"]
        self.names = [*(p.name for p in variables), *factors.potential_names]
        self.unlabelled = factors.unlabelled_potentials
        users_potentials = factors.potentials[: len(factors.potential_names)]  # Any later ones are the package's own.
        terms = [*map(_log_prior, variables), *users_potentials]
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
        """The log priors at each row of `theta`, with the shape (points, names)."""
        if self.are_flat:
            return np.zeros((len(theta), len(self.names)))
        with np.errstate(all="ignore"):
            # A scale is held in `theta` as log σ, so subtracting k·log σ divides the prior by σᵏ.
            return self._function(theta, as_written)[0] - theta @ self._powers

    def means(self, theta: np.ndarray, weights: np.ndarray, as_written: np.ndarray) -> np.ndarray:
        """The mean of each log prior over the rows of `theta`, under `weights` that add up to 1."""
        is_counted = weights > 0  # A point without weight may have an infinite log prior.
        return weights[is_counted] @ self(theta[is_counted], as_written)

    def _power_laws(self, vector: ParameterVector) -> np.ndarray:
        """The power k of each scale σ that is to be divided out of each prior, with the shape (coordinates, names).

        If a prior behaves like σᵏ in a tail, its logarithm is a straight line in log σ there, with the slope k. The
        tail where σ goes to zero is used if it is straight, and otherwise the one where σ goes to infinity.
        """
        sizes = [p.size for p in vector.parameters]
        owners = np.repeat([p.name for p in vector.parameters], sizes)
        is_logged = np.repeat([_is_logged(p) for p in vector.parameters], sizes)
        is_flat_scalar = np.repeat([family(p.dist) == "Flat" and p.size == 1 for p in vector.parameters], sizes)
        powers = np.zeros((vector.size, len(self.names)))
        for j in np.flatnonzero((is_logged | is_flat_scalar) & (vector.roles != "latent")).tolist():
            below = self._tail_slopes(vector, j, sign=-1)
            above = self._tail_slopes(vector, j, sign=1)
            slopes = np.where(np.isnan(below), above, below)
            if is_logged[j]:
                # A scale's own prior may have no straight tail, as with a LogNormal. Dividing out 1/σ then leaves the
                # density of log σ, whose width is the one that matters.
                is_own_prior = np.array(self.names) == owners[j]
                powers[j] = np.where(np.isnan(slopes) & is_own_prior, -1, np.nan_to_num(slopes))
            else:
                # The user may have written log σ as a flat variable. It is taken for the log of a scale in those priors
                # that are straight in exactly one of its tails.
                has_one_straight_tail = np.isnan(below) != np.isnan(above)
                powers[j] = np.where(has_one_straight_tail, slopes, 0)
        return powers

    def _tail_slopes(self, vector: ParameterVector, coordinate: int, sign: int) -> np.ndarray:
        """The slope of each log prior far out along one coordinate, on the side `sign`. It is NaN for a curved one."""
        points = np.tile(vector.probes[0], (len(FAR), 1))  # A probe is a parameter vector near the initial one.
        points[:, coordinate] += sign * FAR
        with np.errstate(all="ignore"):
            (log_priors,) = self._function(points, np.ones(vector.size, bool))
            inner, outer = np.diff(log_priors, axis=0) / np.diff(sign * FAR)[:, None]
            return np.where(np.abs(outer - inner) < SAME_SLOPE, outer, np.nan)


def _is_logged(p: Parameter) -> bool:
    """Whether the variable's unconstrained coordinates are its logarithms."""
    return p.backward.owner is not None and isinstance(operation(p.backward.owner), ps.Exp)


def _log_prior(p: Parameter) -> Variable:
    """The graph of a variable's log prior, or of the wall that stands in for a Uniform with constant bounds.

    The wall is a high power of the distance to the middle of the range. It is scaled to behave like the −z²/2 of a
    Normal prior: its mean is −½ under the prior itself, and near 0 if the data keep the variable away from the ends.
    """
    bounds = parameters(p.dist) if family(p.dist) == "Uniform" else []
    if not bounds or not all(isinstance(root, Constant) for root in graph_inputs(bounds)):
        return p.logp
    lower, upper = evaluate(bounds)
    # A range within ±1 is taken for that of a probability or a correlation, which cannot be widened.
    if max(np.abs(lower).max(), np.abs(upper).max()) <= 1:
        return p.logp
    # A range that begins at 0 can be widened only upwards, so it gets no wall at 0.
    middle = np.where(lower == 0, 0, (lower + upper) / 2)
    distance = (p.value - middle) / (upper - middle)
    return -(EDGE_POWER + 1) / 2 * (distance**EDGE_POWER).sum()
