"""The number of observations n, on which the fraction d/n and the prior of a search both rest."""

from collections.abc import Mapping

import numpy as np
from scipy import stats

from pymc_scores.backend.compiled import compile_function
from pymc_scores.graph.factors import Factors, Observed
from pymc_scores.graph.families import family
from pymc_scores.predictive.read.candidate import Candidate


def count_observations(candidate: Candidate, head: int = 0, frequencies: Mapping[str, np.ndarray] | None = None) -> int:
    """The observations after the first `head` rows. `frequencies` says how often each row of a variable is repeated.

    The count must not change when rows are pooled without loss. So a binomial or a multinomial row holds its trials,
    and a Poisson row holds its events. With latents, the events of a row are not independent, and it counts once.
    """
    total = 0
    for o in candidate.written.observed:
        kind = family(o.dist) if o.dist is not None else ""
        if kind == "Binomial" and np.isfinite(o.space.upper).all():
            held = np.asarray(o.space.upper)
        elif kind == "Multinomial" or (not candidate.latents and _is_poisson(o, candidate.written)):
            held = o.data
        else:
            held = np.ones(o.data.shape if o.is_elementwise else len(o.data), int)
        repeats = (frequencies or {}).get(o.name, np.ones(1, int))
        total += (held.T * repeats.T).T[o.rows >= head].sum()
    return int(total)


def _is_poisson(o: Observed, factors: Factors) -> bool:
    """A density that is written by hand is held against the Poisson one that has the same chance of a zero."""
    if o.support.declared:
        return o.dist is not None and family(o.dist) == "Poisson"
    if o.data.dtype.kind not in "iu" or o.logp.ndim != o.data.ndim:
        return False
    point = {p.value: p.initial for p in factors.parameters} | {other.value: other.data for other in factors.observed}
    function = compile_function(list(point), [o.logp], stable=True)
    with np.errstate(all="ignore"):
        at_zero, beyond = (function(*(point | {o.value: y}).values())[0] for y in (0 * o.data, o.data + 1))
        return bool(np.allclose(beyond, stats.poisson.logpmf(o.data + 1, -at_zero)))
