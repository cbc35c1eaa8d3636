"""Check the weight function w(y) that a user gives to the weighted Hyvärinen score, `rules.Weighted`.

That score is w(2u′ + u²) + 2w′u, where u is the derivative of the log density in the data. It is proper, which means
that the true density has the least expected score, only under conditions on w. It must be a function of its own
observation alone, be continuous, not be negative, and fall to zero at the bounds of the support, such as w(y) = y for
positive data. These conditions are tested numerically, at and around the data.
"""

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

NEGLIGIBLE = 1e-6  # A weight counts as zero up to this fraction of the mean positive weight at the data.
MARGIN = 1e-3  # The error that is allowed in the exponents k and m of `Weight.doubts`, which are found numerically.
# Those exponents are measured at a distance from the bound of this fraction of the data's largest distance from it. The
# second fraction, of the bound itself, is a floor that keeps the distance from being lost in rounding.
NEAR_THE_BOUND = 1e-8
RESOLUTION = 1e-11
MOST_COORDINATES = 100  # If a row has one weight, at most this many of its coordinates are moved to each bound.
SEGMENT_LENGTH = 3  # Jumps are sought within about this many standard deviations of each observation.
BISECTIONS = 45  # The search for a jump halves each segment this many times.
# After the bisections, a change is a jump if it exceeds this multiple of a negligible weight, plus this fraction of the
# weight at that place.
JUMP_IN_NEGLIGIBLES = 1e3
RELATIVE_JUMP = 1e-6
# Two slopes count as equal if they differ by no more than this fraction of their size, plus this fraction of the
# largest slope.
SLOPE_RTOL = 1e-7
SLOPE_ATOL = 1e-9

# A function from data to a list whose only entry is the gradient of the log density in those data.
type DataGradient = Callable[[np.ndarray], list[np.ndarray]]


class Weight:
    """The weight function of a rule, compiled for NumPy arrays in the shape of the data.

    Creating it runs all the checks that do not involve the density, and raises a ScoreError if one fails. `values` and
    `slopes` hold w and w′ at the data. `rule` is a copy of the rule, with a name that identifies this weight.
    """

    def __init__(self, name: str, rule: Weighted, data: np.ndarray, space: Space) -> None:
        self.name = name
        self.data = data.astype(float)
        self.space = space
        y = pt.tensor(dtype="float64", shape=data.shape)
        try:
            w = rule._weight(y)  # It has as many axes as y, with length 1 on those along which a weight is shared.
            inputs = [v for v in graph_inputs([w]) if v is not y and not isinstance(v, Constant)]
            if any(isinstance(v.type, RandomType) or not isinstance(v, SharedVariable) for v in inputs):
                raise ValueError("it depends on a parameter")
            function = compile_function([y], [w])
            # The gradient of Σ multiplier × w is w′ when the multipliers are all 1. Other multipliers serve the test in
            # `_require_own_values_only`.
            multipliers = w.type()
            gradient = pt.grad((w * multipliers).sum(), y, disconnected_inputs="ignore")
            self._gradient_of_sum = compile_function([y, multipliers], [gradient])
            self._raw = lambda values: function(values)[0]
            self.values = self._raw(self.data)
            if np.broadcast_shapes(self.values.shape, data.shape) != data.shape:
                raise ValueError(f"it has shape {self.values.shape} for data of shape {data.shape}")
            self.slopes = self._gradient_of_sum(self.data, np.ones(self.values.shape))[0]
        except (TypeError, ValueError, IndexError, NotImplementedError, AssertionError) as error:
            raise self._refusal(
                f"cannot be used ({error})",
                "Write it in the data alone, with PyTensor operations, for each value or for each observation",
            ) from error
        self.rule = rule._named_by(np.broadcast_to(self.values, data.shape))
        self._require_usable_at_the_data()
        self._require_own_values_only()
        self._negligible = NEGLIGIBLE * self.values[self.values > 0].mean()
        self._require_zero_at_the_ends()
        self._require_continuous()

    def __call__(self, y: np.ndarray) -> np.ndarray:
        """The weight at y, with zero in place of a negative or undefined value."""
        with np.errstate(all="ignore"):
            return np.fmax(self._raw(y), 0)

    def vanishes(self, element: int, value: float) -> bool:
        """Whether the number at position `element` of the flattened data would have zero weight if it were `value`."""
        y = self.data.copy()
        y.flat[element] = value
        return bool(np.broadcast_to(self(y), y.shape).flat[element] <= self._negligible)

    def doubts(self, slopes: DataGradient, *, fitted: bool = True) -> list[str]:
        """A warning if the weight falls to zero too slowly at a bound where the log density is unbounded.

        At a small distance δ from the bound, let the density be proportional to δᵏ and the weight to δᵐ. The score is
        proper if k + m > 1, and has a finite variance if k + 2m > 3.

        If the density is not `fitted`, k is known, and an error is raised when the first condition fails. A fitted k is
        biased up to the limit of that condition when the true k is below it, so a test of it would show nothing. The
        warning then tests the second condition.
        """
        for bound, moved, inward in self._bounds():
            largest_distance = np.abs(np.where(moved, self.data - bound, 0)).max()
            distance = np.maximum(NEAR_THE_BOUND * largest_distance, RESOLUTION * np.abs(bound))
            near = np.where(moved, bound + inward * distance * 10, self.data)
            nearer = np.where(moved, bound + inward * distance, self.data)
            with np.errstate(all="ignore"):
                # The slope of log δᵏ is k/δ. At `near`, δ is ten times as large, and the weight 10ᵐ times.
                k = np.broadcast_to(slopes(nearer)[0] * (nearer - bound), moved.shape)
                m = np.broadcast_to(np.log10(self(near) / self(nearer)), moved.shape)
            unbounded = moved & (np.abs(k) > MARGIN)
            cause = f"vanishes too slowly at {bound[moved][0]:g} for this density, whose log is unbounded there"
            remedy = "Use the square of the distance to the bound, or the default rule"
            if not fitted and (unbounded & (k + m < 1 + MARGIN)).any():
                raise self._refusal(f"{cause}, so the score is not proper", remedy)
            if fitted and (unbounded & (k + 2 * m < 3 - MARGIN)).any():
                return [str(self._refusal(f"{cause}, so the result may be far off, whatever its error", remedy))]
        return []

    def _refusal(self, cause: str, remedy: str) -> ScoreError:
        return ScoreError(f"The weight w of '{self.name}' {cause}. {remedy}.")

    def _require_usable_at_the_data(self) -> None:
        """Refuse a weight that is negative or not finite at some observation, or zero at all of them."""
        wrong = np.atleast_1d(~((self.values >= 0) & np.isfinite(self.values) & np.isfinite(self.slopes)))
        if wrong.any():
            raise self._refusal(
                f"is negative, or has no finite value and slope, in row {np.argwhere(wrong)[0][0]}",
                "Drop rows that lie outside the region, or correct w",
            )
        if not self.values.any():
            raise self._refusal("is zero at all the data", "Make it positive inside the support")

    def _require_own_values_only(self) -> None:
        """Refuse a weight that depends on other data than its own value or row.

        If it does not, multiplying each weight by a random number multiplies its own slopes by that number.
        """
        multipliers = np.random.default_rng(0).uniform(1, 2, self.values.shape)
        slopes = self._gradient_of_sum(self.data, multipliers)[0]
        if not np.allclose(
            slopes, multipliers * self.slopes, rtol=SLOPE_RTOL, atol=SLOPE_ATOL * np.abs(self.slopes).max()
        ):
            raise self._refusal(
                "reads other values than its own",
                "Compute each weight from one value, or reduce the last axis to one weight for each observation",
            )

    def _bounds(self) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """The ways of moving data to a finite bound, as (the bound, a mask of the values to move, the way inwards).

        The way inwards is 1 from a lower bound and −1 from an upper one. Values that share a weight, as the coordinates
        of a row may, are moved one at a time, since the weight must vanish when any one of them reaches the bound.
        """
        shape = self.data.shape
        # The values that share a weight lie along the axes on which the weights have length 1.
        shape_of_sharers = [n if n_weights == 1 else 1 for n, n_weights in zip(shape, self.values.shape)]
        places = np.arange(np.prod(shape_of_sharers, dtype=int)).reshape(shape_of_sharers)
        for bound, inward in ((self.space.lower, 1), (self.space.upper, -1)):
            finite = np.broadcast_to(np.isfinite(bound), shape)
            for place in np.unique(np.linspace(0, places.size - 1, MOST_COORDINATES).astype(int)):
                moved = finite & (places == place)
                if moved.any():
                    yield np.where(finite, bound, 0.0), moved, inward

    def _require_zero_at_the_ends(self) -> None:
        """Refuse a weight that is positive at a bound of the support, or that is not periodic on the circle."""
        for bound, moved, _ in self._bounds():
            positive = moved & (self(np.where(moved, bound, self.data)) > self._negligible)
            if positive.any():
                raise self._refusal(
                    f"does not vanish at {bound[positive][0]:g}, where the support {self.space} ends, so the score "
                    "would not be proper",
                    "Multiply it by the distance to each bound",
                )
        if self.space.kind == "circular":
            sides = [self(np.full(self.data.shape, angle)) for angle in (-np.pi, np.pi)]
            if np.abs(sides[0] - sides[1]).max() > self._negligible:
                raise self._refusal("differs at −π and π", "Write it in sines and cosines")

    def _require_continuous(self) -> None:
        """Refuse a weight with a jump.

        A random segment is drawn from each observation. It is halved many times, always keeping the half over which the
        weight changes more. A change that is left at the end is a jump.
        """
        spread = self.data.std(axis=0) if self.data.ndim else 0.0
        noise = np.random.default_rng(0).normal(size=self.data.shape)
        step = SEGMENT_LENGTH * np.where(spread > 0, spread, 1 + np.abs(self.data)) * noise
        for sign in (-1, 1):
            segment = np.clip(self.data + sign * step, self.space.lower, self.space.upper) - self.data
            # The part that is kept begins at the fraction `start` of the segment. `before` and `after` are the weights
            # at its two ends.
            start = np.zeros(self.values.shape)
            before = self(self.data)
            after = self(self.data + segment)
            for half in 0.5 ** np.arange(1, BISECTIONS + 1):
                middle = self(self.data + (start + half) * segment)
                changes_more_later = np.abs(after - middle) > np.abs(middle - before)
                # Where the weight reaches zero, that place is followed, since a steep rise elsewhere could hide a jump.
                reaches_zero = (before > 0) & (after == 0)
                keeps_later_half = np.where(reaches_zero, middle > 0, changes_more_later)
                start = np.where(keeps_later_half, start + half, start)
                before = np.where(keeps_later_half, middle, before)
                after = np.where(keeps_later_half, after, middle)
            if (np.abs(after - before) > JUMP_IN_NEGLIGIBLES * self._negligible + RELATIVE_JUMP * before).any():
                raise self._refusal(
                    "has a jump, so the score would not be proper",
                    "Let it fall to zero at the edge of the region, as the distance to that edge does",
                )
