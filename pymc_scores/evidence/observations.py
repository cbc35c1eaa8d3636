"""The number of observations n, on which the fraction d/n rests."""

import numpy as np

from pymc_scores.graph.families import family
from pymc_scores.predictive.read.candidate import Candidate
from pymc_scores.protocol.protocol import SPARE_STEPS
from pymc_scores.protocol.start import start_after


def count_observations(candidate: Candidate, size: int, head: int = 0) -> int:
    """The observations after the first `head` rows, for a model of `size` parameters.

    A row is one observation, unless it pools several. A binomial or multinomial row holds its trials. In a table of
    Poisson counts, which has so few rows that a start would take over half, a row holds its count.
    """
    rows = candidate.n_values
    is_table = 2 * start_after(size, rows, SPARE_STEPS["comparison"]) > rows and not candidate.latents
    total = 0
    for o in candidate.written.observed:
        kind = family(o.dist) if o.dist is not None else ""
        later = o.rows >= head
        if kind == "Binomial" and np.isfinite(o.space.upper).all():
            total += np.asarray(o.space.upper)[later].sum()
        elif kind == "Multinomial" or (kind == "Poisson" and is_table):
            total += int(max(o.data[later].sum(), later.sum()))
        else:
            total += o.data[later].size if o.is_elementwise else int(later.sum())
    return int(total)
