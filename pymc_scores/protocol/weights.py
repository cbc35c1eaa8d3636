"""Weights for the terms of a prequential score: the user's own, or automatic ones that remove the units of the data.

The score predicts the data one *step* (a row, or a group of rows) at a time, after an unscored *start*, and adds up
the losses, or *terms*. A Hyvärinen term has the units of 1/y², so the most precisely predicted rows would dominate the
sum. The automatic weights divide each term by the Fisher information of its predictive distribution, which for a Normal
is 1/variance. All the models get the same weights. A weight does not depend on the value that it is about to score,
so the score stays proper.

In the shapes below, an *element* is one scalar of the data, an *order* is one permutation of the steps, and a
*replicate* is one independent Monte Carlo estimate.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from pymc_scores.errors import ScoreError
from pymc_scores.protocol.timeline import Timeline
from pymc_scores.results.terms import Terms
from pymc_scores.validation import as_numbers

# This log weight gives a model no say. It is finite, so that the softmax is defined even if all the models have it.
NO_SAY = -1e300

type Weights = Literal["auto"] | ArrayLike | None


def is_auto(weights: Weights) -> bool:
    """Whether the weights are "auto". Any other string is refused."""
    if isinstance(weights, str) and weights != "auto":
        raise ScoreError(f'weights={weights!r} is unknown. Use None, "auto" or an array with one for each step.')
    return isinstance(weights, str)


def weights_by_row(weights: ArrayLike | None, timeline: Timeline) -> np.ndarray:
    """A weight for each row, from the user's array of one for each row, or for each step in the default order."""
    values = as_numbers(weights, "weights")
    n_rows = len(timeline.labels)  # The timeline labels each row with its group, and `natural` is its default order.
    if values.shape not in ((n_rows,), (timeline.n_steps,)) or (values < 0).any() or not values.any():
        raise ScoreError(
            f"weights= needs {timeline.n_steps} numbers, one for each step, the start's included. None may be "
            f"negative, and some must be positive. It has shape {values.shape}."
        )
    return values if len(values) == n_rows else values[timeline.steps(timeline.natural)]


def weighted(terms: Mapping[Hashable, Terms], weights: np.ndarray) -> dict[Hashable, Terms]:
    """Each model's terms times the same weights, of shape (elements,) or (orders, replicates, elements)."""
    result = {}
    for name, own in terms.items():
        n_orders = len(own.steps)
        result[name] = own.weighted(weights * np.ones((n_orders, 1, 1)))
    return result


def pooled_weights(information: np.ndarray, log_terms: Sequence[Terms], start_fits: np.ndarray) -> np.ndarray:
    """The automatic weights, of shape (orders, replicates, elements): one over the models' mean Fisher information.

    The mean is geometric. Each model counts by its probability given the earlier steps, so that a poor one has no say.

    `information` has shape (models, orders, replicates, elements), and is NaN where unknown. `log_terms` holds each
    model's terms under the log rule, which are minus its log predictive densities. Those do not cover the start, so
    `start_fits` stands in for it: the posterior mean log likelihood of the start, of shape (models, orders).
    """
    steps = log_terms[0].steps  # This is the step of each element, of shape (orders, elements).
    start = log_terms[0].start
    losses = np.array([terms.by_step for terms in log_terms])  # The shape is (models, orders, scored steps).
    earlier_losses = losses.cumsum(axis=2) - losses
    # This is each model's log probability before each scored step, up to a constant.
    log_odds_by_step = start_fits[..., None] - earlier_losses
    step_of_element = np.maximum(steps - start, 0)  # The elements of the start borrow the first scored step.
    # Each element takes the value of its step, and the new axis broadcasts that over the replicates.
    log_odds = np.take_along_axis(log_odds_by_step, step_of_element[None], axis=2)[:, :, None]
    is_known = information > 0
    is_scored = (steps >= start)[:, None]
    if (is_scored & ~is_known.any(axis=0)).any():
        raise ScoreError('weights="auto" needs the information of each predictive, and one has none. Use weights=None.')
    probabilities = softmax(np.where(is_known, log_odds, NO_SAY), axis=0)
    log_information = np.log(np.where(is_known, information, 1))
    return np.exp(-(probabilities * log_information).sum(axis=0))
