"""Remember the fit of each sub-model in a variable selection, and repair the fits that missed their maximum.

A sub-model is a mask: a boolean vector that says which terms it includes. A sampler visits the same sub-models many
times, so each is fitted once and its result is kept.

The stored results also give a check. Adding a term can never lower the maximum of a likelihood. So if an outer
sub-model fits worse than an inner one, which is the same but for one term fewer, the optimiser stopped short on the
outer one. We then fit it again, starting from the inner one's estimate.
"""

from collections.abc import Callable

import numpy as np

from pymc_scores.subsets.family import Ending, Family
from pymc_scores.subsets.smooth import Smooth

WORSE = 0.01  # A log likelihood must fall short by this much to count as worse, which is well above a fit's tolerance.

type Show = Callable[[float], None]  # It reports progress, and takes the share of the work that is done.


class FittedSubModels:
    """A function from a matrix of masks to their log Bayes factors, which fits each sub-model only once.

    The factors are against the smallest model. The `family` does the fitting: by iteration if it is a `Smooth` one, and
    otherwise by least squares, which is exact and so never needs repair.
    """

    def __init__(self, family: Family) -> None:
        self.family = family
        # For each fitted sub-model: its log Bayes factor, the `Ending` of its fit, and its greatest log likelihood.
        self._known: dict[bytes, tuple[float, int, float]] = {}

    def __call__(self, masks: np.ndarray, show: Show | None = None) -> np.ndarray:
        keys = _keys(masks)
        new_rows = {key: row for row, key in enumerate(keys) if key not in self._known}
        if new_rows:
            self._fit(masks[list(new_rows.values())], show)
        return np.array([self._known[key][0] for key in keys])

    def _fit(self, masks: np.ndarray, show: Show | None = None) -> None:
        """Fit these sub-models, and store the results in place of any earlier ones."""
        batches = self.family.batches(masks)
        for done, batch in enumerate(batches, start=1):
            fits = self.family.fit(batch)
            results = zip(fits.log_bf.tolist(), fits.outcomes.tolist(), fits.heights.tolist())
            self._known.update(zip(_keys(batch), results))
            if show:
                show(done / len(batches))

    def count(self, ending: Ending | None = None) -> int:
        """The number of sub-models that have been fitted, or of those whose fit had this ending."""
        if ending is None:
            return len(self._known)
        return [own for _, own, _ in self._known.values()].count(ending)

    def mend(self) -> bool:
        """Refit each sub-model that fits worse than an inner one, from that one's estimate. Returns whether any did."""
        if not isinstance(self.family, Smooth):
            return False
        outer, inner = self.worse_than_inner()
        needs_mending = len(outer) > 0
        # An improved fit may in turn beat a larger sub-model, so this can take a round for each size.
        n_terms = outer.shape[1]
        for _ in range(n_terms):
            if not len(outer):
                break
            for batch in self.family.batches(outer):
                self.family.restart(batch, inner[: len(batch)])
                inner = inner[len(batch) :]
            self._fit(outer)
            outer, inner = self.worse_than_inner()
        return needs_mending

    def worse_than_inner(self) -> tuple[np.ndarray, np.ndarray]:
        """The masks of the sub-models that fit worse than one with a term fewer, and of the best such one for each."""
        # `owners` gives the number of the term to which each coefficient under selection belongs.
        n_terms = int(self.family.design.coordinates.owners.max()) + 1
        no_masks = np.empty((0, n_terms), bool)
        if not isinstance(self.family, Smooth):
            return no_masks, no_masks
        maxima = {key: maximum for key, (_, ending, maximum) in self._known.items() if ending != Ending.NO_MAXIMUM}
        if not maxima:
            return no_masks, no_masks
        packed = np.frombuffer(b"".join(maxima), np.uint8).reshape(len(maxima), -1)
        masks = np.unpackbits(packed, axis=1, count=n_terms).astype(bool)
        log_likelihoods = np.array(list(maxima.values()))

        # For each sub-model and each of its terms, flipping that term's bit gives the key of an inner sub-model.
        models, terms = np.nonzero(masks)
        bit_of_term = np.packbits(np.eye(n_terms, dtype=bool), axis=1)
        inner_keys = packed[models] ^ bit_of_term[terms]
        inner_maxima = np.array([maxima.get(key.tobytes(), -np.inf) for key in inner_keys])
        shortfalls = np.zeros(masks.shape)
        shortfalls[models, terms] = inner_maxima - log_likelihoods[models]

        is_worse = shortfalls.max(axis=1) > WORSE
        outer = masks[is_worse]
        dropped_term = shortfalls[is_worse].argmax(axis=1)
        return outer, outer & (np.arange(n_terms) != dropped_term[:, None])


def _keys(masks: np.ndarray) -> list[bytes]:
    """Each mask packed into bytes, with one bit for each term, so that it can be the key of a dict."""
    return [row.tobytes() for row in np.packbits(masks, axis=1)]
