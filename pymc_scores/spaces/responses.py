"""A model that observes any smooth monotone function of the common response."""

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.errors import ScoreError
from pymc_scores.spaces.scales import ScaleLike, named_transform
from pymc_scores.validation import same_values

_SIZES = np.logspace(-30, 30, 2401)
NEAR_ZERO = 1e-12  # a stretch that ends this near to zero is taken to reach it


def named_response(response: ScaleLike) -> Transform | None:
    """Read ``response=``."""
    if callable(response) and not isinstance(response, Transform):
        return Monotone(response)
    return named_transform(response, "response")


class Monotone(Transform):
    """A function, with its inverse found by bisection on a stretch where it is monotone."""

    name = "function"

    def __init__(self, function: Callable) -> None:
        self.function = function
        y = pt.dvector()
        try:
            value = pt.as_tensor(function(y))
            self.evaluate = NumPyFunction([y], [value, pt.grad(value.sum(), y)])
        except Exception as error:
            raise ScoreError(
                f"The function in response= could not be differentiated ({type(error).__name__}: {error}). Write it "
                "with arithmetic and pm.math, such as lambda y: (y**0.5 - 1) / 0.5."
            ) from error
        self.grid = np.empty(0)
        self.ends = (-np.inf, np.inf)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self.function(value.ravel()).reshape(value.shape)

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        """For constants. A value that the function never takes goes to the nearer end of the stretch."""
        (wanted,) = evaluate([value])
        levels = self.evaluate(self.grid)[0]
        sign = 1 if levels[-1] > levels[0] else -1
        target = sign * wanted.ravel()
        place = np.searchsorted(np.maximum.accumulate(sign * levels), target)
        low = self.grid[(place - 1).clip(0)]
        high = self.grid[place.clip(max=len(levels) - 1)]
        for _ in range(64):
            below = sign * self.evaluate(middle := (low + high) / 2)[0] < target
            low = np.where(below, middle, low)
            high = np.where(below, high, middle)
        found = np.select([target <= sign * levels[0], target >= sign * levels[-1]], self.ends, high)
        return pt.constant(found.reshape(wanted.shape))

    def fitted(self, name: str, observed: np.ndarray, responses: Sequence[np.ndarray]) -> "Monotone":
        """The function on the stretch that holds the data. `responses` are the data of rivals that observe y itself."""
        responses = [y.ravel().astype(float) for y in responses if y.size == observed.size]
        matching = [y for y in responses if same_values(self.evaluate(y)[0], observed.ravel())]
        if responses and not matching:
            raise ScoreError(f"'{name}' is not that function of the other models' data. Correct response=.")
        stretches = [(s, s.backward(pt.constant(observed.ravel())).data) for s in self._stretches(matching)]
        stretches = [(s, y) for s, y in stretches if same_values(self.evaluate(y)[0], observed.ravel())]
        if matching:
            stretches = [(s, y) for s, y in stretches if same_values(y, matching[0])]
        elif len(stretches) > 1:  # as for a square, whose response is taken to be positive
            stretches = [(s, y) for s, y in stretches if s.ends == (0, np.inf)]
        if len(stretches) != 1:
            raise ScoreError(
                f"The function in response= is not monotone on the data of '{name}', or does not take their values. "
                "Correct response=."
            )
        return stretches[0][0]

    def _stretches(self, points: Sequence[np.ndarray]) -> list["Monotone"]:
        grid = np.unique(np.concatenate([-_SIZES, _SIZES, *points]))
        for _ in range(6):  # close in on each turn, pole and end of the domain
            levels, slopes = self.evaluate(grid)
            # Where the function overflows or levels out, it keeps the direction that it had.
            known = np.flatnonzero(np.abs(slopes) > 0)
            if not known.size:
                return []
            signs = np.sign(slopes)[known[np.searchsorted(known, np.arange(len(grid))).clip(max=len(known) - 1)]]
            signs = np.where(np.isnan(levels), 0, signs)
            with np.errstate(invalid="ignore"):
                against = signs[1:] * np.diff(levels) < -1e-9 * np.abs(levels[1:])
            breaks = np.flatnonzero((np.diff(signs) != 0) | against)
            inner = [np.linspace(grid[i], grid[i + 1], 200) for i in breaks[:50] if grid[i] * grid[i + 1] > 0]
            pieces = zip(np.split(grid, breaks + 1), np.split(signs, breaks + 1))
            grid = np.unique(np.concatenate([grid, *inner]))
        stretches = []
        for piece in (piece for piece, own in pieces if own[0] and len(piece) > 1):
            stretch = copy(self)
            stretches.append(stretch)
            ends = [0.0 if abs(x) <= NEAR_ZERO else np.inf * x if abs(x) >= _SIZES[-1] else x for x in piece[[0, -1]]]
            stretch.grid = piece
            stretch.ends = (ends[0], ends[1])
        return stretches
