"""Weights for the terms of a prequential score. Any that do not depend on their own outcome keep it proper."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from pymc_scores.errors import ScoreError
from pymc_scores.protocol.timeline import Timeline
from pymc_scores.results.terms import Terms
from pymc_scores.validation import as_numbers

type Weights = Literal["auto"] | ArrayLike | None


def is_auto(weights: Weights) -> bool:
    if isinstance(weights, str) and weights != "auto":
        raise ScoreError(f'weights={weights!r} is unknown. Use None, "auto" or an array with one for each step.')
    return isinstance(weights, str)


def weights_by_row(weights: ArrayLike | None, timeline: Timeline) -> np.ndarray:
    """Read an array with a weight for each row, or for each step in the order of the rows as they stand."""
    values = as_numbers(weights, "weights")
    n_rows = len(timeline.labels)
    if values.shape not in ((n_rows,), (timeline.n_steps,)) or (values < 0).any() or not values.any():
        raise ScoreError(
            f"weights= needs {timeline.n_steps} numbers, one for each step, the start's included. None may be "
            f"negative, and some must be positive. It has shape {values.shape}."
        )
    return values if len(values) == n_rows else values[timeline.steps(timeline.natural)]


def weighted(terms: Mapping[Hashable, Terms], weights: np.ndarray) -> dict[Hashable, Terms]:
    """Each model's terms under weights that they all share: one for each element, or from `pooled_weights`."""
    return {name: own.weighted(weights * np.ones((len(own.steps), 1, 1))) for name, own in terms.items()}


def pooled_weights(information: np.ndarray, log_terms: Sequence[Terms], start_fits: np.ndarray) -> np.ndarray:
    """The reciprocal of the predictives' information, with shape (orders, replicates, elements).

    `information` has a leading axis of models, and is NaN where unknown. Its geometric mean is taken, and each model
    counts by its probability given the earlier steps, so that a poor one has no say. At the first step that
    probability comes from `start_fits`, the posterior mean log likelihood of the start by model and order.
    """
    steps = log_terms[0].steps
    start = log_terms[0].start
    losses = np.array([terms.by_step for terms in log_terms])
    past = start_fits[..., None] - (losses.cumsum(axis=2) - losses)
    past = np.take_along_axis(past, np.maximum(steps - start, 0)[None], axis=2)[:, :, None]
    known = information > 0
    if (~known.any(axis=0) & (steps >= start)[:, None]).any():
        raise ScoreError('weights="auto" needs the information of each predictive, and one has none. Use weights=None.')
    shares = softmax(np.where(known, past, -1e300), axis=0)
    return np.exp(-(shares * np.log(np.where(known, information, 1))).sum(axis=0))
