"""Whether the weight of `rules.Weighted` keeps the score proper."""

from collections.abc import Callable, Iterator

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from pymc_scores.backend.compiled import compile_function
from pymc_scores.errors import ScoreError
from pymc_scores.rules import Weighted
from pymc_scores.spaces.base import Space

NEGLIGIBLE = 1e-6  # of a typical weight
MARGIN = 1e-3  # on the exponents at an end, which are found numerically

type DataGradient = Callable[[np.ndarray], list[np.ndarray]]  # from data to the gradient of log q in them


class Weight:
    """A rule's weight as a function of arrays in the shape of the data. Building it makes the checks on w alone."""

    def __init__(self, name: str, rule: Weighted, data: np.ndarray, space: Space) -> None:
        self.name = name
        self.data = data.astype(float)
        self.space = space
        y = pt.tensor(dtype="float64", shape=data.shape)
        try:
            w = rule._weight(y)
            inputs = [v for v in graph_inputs([w]) if v is not y and not isinstance(v, Constant)]
            if any(isinstance(v.type, RandomType) or not isinstance(v, SharedVariable) for v in inputs):
                raise ValueError("it depends on a parameter")
            probe = w.type()
            function = compile_function([y], [w])
            self._pullback = compile_function([y, probe], [pt.grad((w * probe).sum(), y, disconnected_inputs="ignore")])
            self._raw = lambda values: function(values)[0]
            self.values = self._raw(self.data)
            if np.broadcast_shapes(self.values.shape, data.shape) != data.shape:
                raise ValueError(f"it has shape {self.values.shape} for data of shape {data.shape}")
            self.slopes = self._pullback(self.data, np.ones(self.values.shape))[0]
        except (TypeError, ValueError, IndexError, NotImplementedError, AssertionError) as error:
            raise self._refusal(
                f"cannot be used ({error})",
                "Write it in the data alone, with PyTensor operations, for each value or for each observation",
            ) from error
        self.rule = rule._named_by(np.broadcast_to(self.values, data.shape))
        self._require_usable_at_the_data()
        self._negligible = NEGLIGIBLE * self.values[self.values > 0].mean()
        self._require_zero_at_the_ends()
        self._require_continuous()

    def __call__(self, y: np.ndarray) -> np.ndarray:
        """Zero outside the region in which it is positive."""
        with np.errstate(all="ignore"):
            return np.fmax(self._raw(y), 0)

    def vanishes(self, element: int, value: float) -> bool:
        """Whether the weight of one of the data's values is zero when it alone is changed."""
        y = self.data.copy()
        y.flat[element] = value
        return bool(np.broadcast_to(self(y), y.shape).flat[element] <= self._negligible)

    def doubts(self, slopes: DataGradient, *, fitted: bool = True) -> list[str]:
        """A density that goes as δᵏ at a distance δ from a bound needs a weight that dies fast enough.

        If that goes as δᵐ, the score is proper for k + m > 1, and has a variance for k + 2m > 3. A `fitted` k is
        biased up to the first of these limits where the true one is below it, so the second is asked for too.
        """
        for end, moved, inward in self._ends():
            reach = np.maximum(1e-8 * np.abs(np.where(moved, self.data - end, 0)).max(), 1e-11 * np.abs(end))
            near, nearer = (np.where(moved, end + inward * reach * step, self.data) for step in (10, 1))
            with np.errstate(all="ignore"):
                k = np.broadcast_to(slopes(nearer)[0] * (nearer - end), moved.shape)
                m = np.broadcast_to(np.log10(self(near) / self(nearer)), moved.shape)
            steep = moved & (np.abs(k) > MARGIN)
            cause = f"vanishes too slowly at {end[moved][0]:g} for this density, whose log is unbounded there"
            remedy = "Use the square of the distance to the bound, or the default rule"
            if not fitted and (steep & (k + m < 1 + MARGIN)).any():
                raise self._refusal(f"{cause}, so the score is not proper", remedy)
            if fitted and (steep & (k + 2 * m < 3 - MARGIN)).any():
                return [str(self._refusal(f"{cause}, so the result may be far off, whatever its error", remedy))]
        return []

    def _refusal(self, cause: str, remedy: str) -> ScoreError:
        return ScoreError(f"The weight w of '{self.name}' {cause}. {remedy}.")

    def _require_usable_at_the_data(self) -> None:
        wrong = np.atleast_1d(~((self.values >= 0) & np.isfinite(self.values) & np.isfinite(self.slopes)))
        if wrong.any():
            raise self._refusal(
                f"is negative, or has no finite value and slope, in row {np.argwhere(wrong)[0][0]}",
                "Drop rows that lie outside the region, or correct w",
            )
        if not self.values.any():
            raise self._refusal("is zero at all the data", "Make it positive inside the support")
        probe = np.random.default_rng(0).uniform(1, 2, self.values.shape)
        mixed = self._pullback(self.data, probe)[0]
        atol = 1e-9 * np.abs(self.slopes).max()
        if not np.allclose(mixed, probe * self.slopes, rtol=1e-7, atol=atol):
            raise self._refusal(
                "reads other values than its own",
                "Compute each weight from one value, or reduce the last axis to one weight for each observation",
            )

    def _ends(self) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Each finite bound, a set of values that can go to it together, and the direction inwards."""
        shape = self.data.shape
        shared = [n if own == 1 else 1 for n, own in zip(shape, self.values.shape)]
        places = np.arange(np.prod(shared, dtype=int)).reshape(shared)  # of the values that share a weight
        for bound, inward in ((self.space.lower, 1), (self.space.upper, -1)):
            finite = np.broadcast_to(np.isfinite(bound), shape)
            for place in np.unique(np.linspace(0, places.size - 1, 100).astype(int)):
                moved = finite & (places == place)
                if moved.any():
                    yield np.where(finite, bound, 0.0), moved, inward

    def _require_zero_at_the_ends(self) -> None:
        for end, moved, _ in self._ends():
            left = moved & (self(np.where(moved, end, self.data)) > self._negligible)
            if left.any():
                raise self._refusal(
                    f"does not vanish at {end[left][0]:g}, where the support {self.space} ends, so the score would "
                    "not be proper",
                    "Multiply it by the distance to each bound",
                )
        if self.space.kind == "circular":
            sides = [self(np.full(self.data.shape, angle)) for angle in (-np.pi, np.pi)]
            if np.abs(sides[0] - sides[1]).max() > self._negligible:
                raise self._refusal("differs at −π and π", "Write it in sines and cosines")

    def _require_continuous(self) -> None:
        """From each observation, bisect a segment towards where the weight changes most abruptly."""
        spread = self.data.std(axis=0) if self.data.ndim else 0.0
        noise = np.random.default_rng(0).normal(size=self.data.shape)
        step = 3 * np.where(spread > 0, spread, 1 + np.abs(self.data)) * noise
        for sign in (-1, 1):
            span = np.clip(self.data + sign * step, self.space.lower, self.space.upper) - self.data
            start = np.zeros(self.values.shape)
            before = self(self.data)
            after = self(self.data + span)
            for width in 0.5 ** np.arange(1, 46):
                middle = self(self.data + (start + width) * span)
                # An edge of the region comes first, since a steep rise elsewhere could hide it.
                by_size = np.abs(after - middle) > np.abs(middle - before)
                later = np.where((before > 0) & (after == 0), middle > 0, by_size)
                start += width * later
                before = np.where(later, middle, before)
                after = np.where(later, after, middle)
            if (np.abs(after - before) > 1e3 * self._negligible + 1e-6 * before).any():
                raise self._refusal(
                    "has a jump, so the score would not be proper",
                    "Let it fall to zero at the edge of the region, as the distance to that edge does",
                )
