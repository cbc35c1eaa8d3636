"""The sub-models that have been fitted, and the check that none fits worse than one inside it."""

from collections.abc import Callable

import numpy as np

from pymc_scores.subsets.family import Ending, Family
from pymc_scores.subsets.smooth import Smooth

WORSE = 0.01  # in log likelihood, which is well above the tolerance of a fit

type Show = Callable[[float], None]  # takes the share that is done


class FittedSubModels:
    """The log Bayes factors of sub-models, each fitted once."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self._known: dict[bytes, tuple[float, int, float]] = {}

    def __call__(self, masks: np.ndarray, show: Show | None = None) -> np.ndarray:
        keys = _keys(masks)
        new = {key: k for k, key in enumerate(keys) if key not in self._known}
        if new:
            self._fit(masks[list(new.values())], show)
        return np.array([self._known[key][0] for key in keys])

    def _fit(self, masks: np.ndarray, show: Show | None = None) -> None:
        batches = self.family.batches(masks)
        for done, batch in enumerate(batches, 1):
            fits = self.family.fit(batch)
            self._known.update(
                zip(_keys(batch), zip(fits.log_bf.tolist(), fits.outcomes.tolist(), fits.heights.tolist()))
            )
            if show:
                show(done / len(batches))

    def count(self, outcome: Ending | None = None) -> int:
        return sum(outcome is None or own == outcome for _, own, _ in self._known.values())

    def mend(self) -> bool:
        """Fit each sub-model that is worse than one inside it again, from that one's estimate.

        Returns whether any was.
        """
        outer, inner = self.worse_than_inner()
        needs_mending = bool(len(outer))
        # A better fit may show up a larger sub-model in turn, so this can go through all the sizes.
        for _ in range(outer.shape[1]):
            if not (len(outer) and isinstance(self.family, Smooth)):
                break
            for batch in self.family.batches(outer):
                self.family.restart(batch, inner[: len(batch)])
                inner = inner[len(batch) :]
            self._fit(outer)
            outer, inner = self.worse_than_inner()
        return needs_mending

    def worse_than_inner(self) -> tuple[np.ndarray, np.ndarray]:
        """The sub-models that fit worse than one with a term fewer, and the best such one for each."""
        p = int(self.family.design.coordinates.owners.max()) + 1
        if not isinstance(self.family, Smooth):  # least squares is exact
            return np.empty((0, p), bool), np.empty((0, p), bool)
        fitted = {key: height for key, (_, outcome, height) in self._known.items() if outcome != Ending.NO_MAXIMUM}
        packed = np.frombuffer(b"".join(fitted), np.uint8).reshape(len(fitted), -1)
        masks = np.unpackbits(packed, axis=1, count=p).astype(bool)
        heights = np.array(list(fitted.values()))
        places, terms = np.nonzero(masks)
        smaller = packed[places]
        smaller[np.arange(len(terms)), terms // 8] ^= np.uint8(128) >> (terms % 8).astype(np.uint8)
        gaps = np.zeros(masks.shape)
        gaps[places, terms] = [fitted.get(row.tobytes(), -np.inf) for row in smaller] - heights[places]
        is_worse = gaps.max(axis=1) > WORSE
        outer = masks[is_worse]
        return outer, outer & (np.arange(p) != gaps[is_worse].argmax(axis=1)[:, None])


def _keys(masks: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in np.packbits(masks, axis=1)]
