"""Check the arguments that choose a Bayes factor, and find the fraction for a fractional one.

The fractional Bayes factor of O'Hagan (1995) makes an improper prior proper by multiplying it by the likelihood raised
to a small power b, the *fraction*. The rest of the likelihood then compares the models. A fraction m/n is worth m of
the n observations. By default m is as small as it can be: for two regressions with 2 and 3 parameters on 100 rows, b
is 3/100. The other objective factors set aside a few actual rows instead, a *training sample*.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from numbers import Real

from pymc_scores.errors import ScoreError, about
from pymc_scores.results.evidence import Fractions
from pymc_scores.results.text import listed
from pymc_scores.validation import whole_number

SELECT_KINDS = ("auto", "fractional", "intrinsic", "ordinary")

# From a model's name and a power of its likelihood to the parameters whose posterior is then improper.
type ImproperUnder = Callable[[Hashable, float], Sequence[str]]


class NoFraction(ScoreError):
    """No fraction under 1 will do for these models. The caller may fall back on training samples."""


@dataclass(frozen=True)
class EvidenceRequest:
    """The user's arguments that bear on the Bayes factors, checked for consistency.

    `kind` is the factor asked for, and must be one of the `known_kinds`. `argument` is its name in the function that
    the user called, for error messages. A fraction m/n can be given whole as `fraction`, or by its parts: m as `start`
    and n as `n_obs`. For a factor that uses training samples, `start` is their size.
    """

    kind: str
    known_kinds: Sequence[str] = SELECT_KINDS
    argument: str = "evidence"
    n_obs: int | None = None
    fraction: float | None = None
    start: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in self.known_kinds:
            raise ScoreError(f"{self.argument}={self.kind!r} is unknown. Use one of {list(self.known_kinds)}.")
        may_be_fractional = self.kind in ("auto", "fractional")
        if self.start is not None:
            whole_number(self.start, "start", least=0)
            if self.kind == "ordinary":
                raise ScoreError("The ordinary factor sets no observations aside. Drop start=.")
        if self.n_obs is not None:
            whole_number(self.n_obs, "n_obs", least=1)
            if not may_be_fractional:
                raise ScoreError(f'n_obs= sets the fraction of {self.argument}="fractional" only. Drop it.')
        if self.fraction is None:
            return
        if not may_be_fractional:
            raise ScoreError('fraction= belongs to method="fractional". Give the size of a training sample as start=.')
        if self.start is not None or self.n_obs is not None:
            raise ScoreError("start= and n_obs= give the fraction start/n_obs. Give only one of that and fraction=.")
        if not (isinstance(self.fraction, Real) and 0 < float(self.fraction) < 1):
            raise ScoreError(f"fraction={self.fraction!r} must lie between 0 and 1.")


def choose_fractions(
    request: EvidenceRequest,
    sizes: Mapping[Hashable, int],
    observations: Mapping[Hashable, int],
    improper: ImproperUnder,
) -> Fractions:
    """The fraction for each pair (larger model, other model).

    `sizes` counts each model's parameters, and `observations` its data. ``improper(name, b)`` lists the parameters
    whose posterior is improper under the power b of that model's likelihood.

    The minimal fraction is d/n, for the d parameters of the larger model. Two models may count their observations
    differently: a Poisson model counts events, and a negative binomial one counts rows. Then n is the smaller count
    that exceeds d. If d/n leaves a posterior improper, as it does under a flat prior on σ, the fraction is the least
    m/n that leaves both proper.
    """
    by_size = sorted(sizes, key=sizes.__getitem__)
    pairs = [(larger, other) for larger, other in permutations(by_size, 2) if sizes[larger] >= sizes[other]]
    if request.fraction is not None:
        for name in sizes:
            _require_proper(name, request.fraction, improper)
        return dict.fromkeys(pairs, request.fraction)

    fractions = {}
    for larger, other in pairs:
        d = sizes[larger]
        fewer, more = sorted([observations[larger], observations[other]])
        counted = fewer if fewer > d else more
        n = request.n_obs or counted
        least = _least_observations((larger, other), d, n, improper)
        if least >= n and request.n_obs is not None:
            raise ScoreError(
                f"The {d} parameters of '{larger}' would take all of n_obs={n} as their fraction. Use a larger n_obs, "
                "or leave it out."
            )
        if least >= n:
            raise NoFraction(
                f"The {d} parameters of '{larger}' would take all of the {n} observations as their fraction."
            )
        if request.start is not None and not least <= request.start < n:
            raise ScoreError(
                f"start={request.start} must be at least {least}, the fewest observations that '{larger}' and "
                f"'{other}' need, and less than all {n}. Leave it out to get the minimal fraction."
            )
        set_aside = least if request.start is None else request.start
        fractions[larger, other] = set_aside / n
    return fractions


def _least_observations(pair: tuple[Hashable, Hashable], d: int, n: int, improper: ImproperUnder) -> int:
    """The least m from d up for which the fraction m/n leaves both posteriors proper. It is n or more if none does."""

    def is_proper(m: int) -> bool:
        return not any(improper(name, m / n) for name in pair)

    # A check can cost a search for a posterior mode, so the two usual answers are tried before a bisection.
    for m in (d, d + 1):
        if m >= n or is_proper(m):
            return m
    # Since False < True, this finds the first m that is proper, on the assumption that any larger m is proper too.
    return bisect_left(range(n), x=True, lo=d + 2, key=is_proper)


def _require_proper(name: Hashable, fraction: float, improper: ImproperUnder) -> None:
    """Refuse a fraction that the user gave, if it leaves this model's posterior improper."""
    with about(name):
        parameters = improper(name, fraction)
        if parameters:
            raise ScoreError(
                f"With a fraction {fraction:.3g} of the likelihood, the posterior of {listed(parameters)} is improper. "
                "Leave out fraction=, to get the least fraction that is proper."
            )
