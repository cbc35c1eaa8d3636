"""Count the observations n in a model's data, which is not always the number of rows.

The fractional Bayes factor trains a model of d parameters on the fraction d/n of its likelihood, and the prior of a
search over subsets of predictors depends on n too. The count must not change when rows are pooled without loss of
information: 100 Bernoulli rows and one Binomial row of 100 trials must give the same Bayes factor.
"""

from collections.abc import Mapping

import numpy as np
from scipy import stats

from pymc_scores.backend.compiled import compile_function
from pymc_scores.graph.factors import Factors, Observed
from pymc_scores.graph.families import family
from pymc_scores.predictive.read.candidate import Candidate


def count_observations(candidate: Candidate, head: int = 0, frequencies: Mapping[str, np.ndarray] | None = None) -> int:
    """The number of observations in a model's data, leaving out the first `head` rows.

    A binomial or multinomial row counts its trials, and a Poisson row its events. If the model has latent variables,
    the events of a Poisson row are not independent, so it counts once. Otherwise each value counts once, or each row if
    its values have one joint density. `frequencies` says, by variable, how many times each row is repeated.

    The `candidate` is the model as it has been read, and its `written` holds the log densities as the user wrote them.
    """
    total = 0
    for o in candidate.written.observed:
        kind = family(o.dist) if o.dist is not None else ""
        if kind == "Binomial" and np.isfinite(o.space.upper).all():
            counts = np.asarray(o.space.upper)  # The upper end of the support is the number of trials.
        elif kind == "Multinomial" or (not candidate.latents and _is_poisson(o, candidate.written)):
            counts = o.data
        else:
            counts = np.ones(o.data.shape if o.is_elementwise else len(o.data), int)
        if frequencies and o.name in frequencies:
            counts = (counts.T * frequencies[o.name].T).T  # The transposes broadcast along the rows.
        # `o.rows` numbers the rows as in the user's array, which may have missing ones that `o.data` lacks.
        total += counts[o.rows >= head].sum()
    return int(total)


def _is_poisson(o: Observed, factors: Factors) -> bool:
    """Whether an observed variable is Poisson, even if the user wrote its density by hand. `factors` is its model."""
    if o.support.declared:  # It has one of PyMC's own distributions.
        return o.dist is not None and family(o.dist) == "Poisson"
    if o.data.dtype.kind not in "iu" or o.logp.ndim != o.data.ndim:
        return False
    # The `value` of a variable is its symbolic input, so this point holds the initial parameters and the data.
    point = {p.value: p.initial for p in factors.parameters} | {other.value: other.data for other in factors.observed}
    function = compile_function(list(point), [o.logp], stable=True)

    def log_probability(counts: np.ndarray) -> np.ndarray:
        inputs = point | {o.value: counts}
        return function(*inputs.values())[0]

    # A Poisson has log p(0) = −rate. That gives the rate, and the density is then tested at counts above zero.
    with np.errstate(all="ignore"):
        rate = -log_probability(np.zeros_like(o.data))
        return bool(np.allclose(log_probability(o.data + 1), stats.poisson.logpmf(o.data + 1, rate)))
