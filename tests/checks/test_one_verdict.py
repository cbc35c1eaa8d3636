"""The same densities, given to comparison and to estimation, get one verdict."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import QUIET
from scipy import stats

import pymc_scores as pms

RNG = np.random.default_rng(0)
Y, PAIRS, WIDE = RNG.normal(size=40), RNG.normal(size=(40, 2)), RNG.normal(size=(12, 60))
POSITIVE, SHARES, ANGLES = RNG.exponential(size=40), RNG.dirichlet([3, 4, 5], 40), RNG.vonmises(0.5, 2, 40)
TURN = ANGLES % (2 * np.pi)


def custom(logp, y=Y):
    signature = {"signature": f"()->({y.shape[1]})"} if y.ndim == 2 else {}
    return lambda a: pm.CustomDist("y", a, logp=logp, observed=y, dtype=y.dtype.name, **signature)


def normal(v, a):
    return pm.logp(pm.Normal.dist(a), v)


def biweight(v, a):
    return pt.log(0.5 * pt.exp(normal(v, a)) + 0.5 * 315 / 256 / 2 * pt.maximum(1 - ((v - a) / 2) ** 2, 0) ** 4)


def on_a_turn(v, a):
    return pm.logp(pm.TruncatedNormal.dist(a, 1.5, lower=-np.pi, upper=np.pi), v)


def exponential(v, a):
    return pm.logp(pm.Exponential.dist(pt.exp(a)), v)


# name: (likelihood, options, the words of the refusal, warning or note; or None for a plain number)
CASES = {
    "smooth": (custom(normal), {}, None),
    "smooth, with a maximum": (custom(biweight), {}, None),
    "kink": (custom(lambda v, a: -abs(v - a) - np.log(2)), {}, "kink"),
    "kink under Brier": (custom(lambda v, a: -abs(v) / pt.exp(a) - a - np.log(2)), {"rule": "brier"}, None),
    "Laplace under Brier": (lambda a: pm.Laplace("y", 0, pt.exp(a), observed=Y), {"rule": "brier"}, None),
    "jump": (custom(lambda v, a: normal(v, a) + pt.log(pt.where(v > a, 1.5, 0.5))), {}, "jump"),
    "edge": (custom(lambda v, a: exponential(v + 9, a)), {}, "ends inside"),
    "censored under Brier": (
        lambda a: pm.Censored("y", pm.Normal.dist(a), upper=1, observed=Y.clip(max=1)),
        {"rule": "brier"},
        "atom",
    ),
    "shares as free coordinates": (
        custom(lambda v, a: pm.logp(pm.Dirichlet.dist(pt.exp(a) * np.r_[3, 4, 5]), v), SHARES),
        {"support": "unit"},
        "tied by a constraint",
    ),
    "not periodic": (custom(on_a_turn, ANGLES), {"support": "circular"}, "differs at"),
    "periodic, with a kink at π": (
        custom(lambda v, a: on_a_turn(v, 0 * a), ANGLES),
        {"support": "circular"},
        "differs at",
    ),
    "angles up to 2π": (lambda a: pm.VonMises("y", a, 2, observed=TURN), {}, None),
    "angles up to 2π, by hand": (
        custom(lambda v, a: pm.logp(pm.VonMises.dist(a, 2), v), TURN),
        {"support": "circular"},
        None,
    ),
    "degrees": (lambda a: pm.VonMises("y", a, 2, observed=np.degrees(TURN)), {}, "radians"),
    "no support": (custom(exponential, POSITIVE), {}, "taken to be (0, inf)"),
    "no constant": (custom(lambda v, a: -((v - a) ** 2)), {"rule": "log"}, "does not integrate to 1"),
    "wrong bivariate normaliser": (
        custom(lambda v, a: -(v**2).sum(-1) / (2 * pt.exp(2 * a)) - a - np.log(2 * np.pi), PAIRS),
        {"rule": "log"},
        "does not integrate to 1",
    ),
    "right bivariate normaliser": (custom(lambda v, a: normal(v, a).sum(-1), PAIRS), {"rule": "log"}, None),
    "60 coordinates": (
        custom(lambda v, a: normal(v, a).sum(-1), np.r_[WIDE, -WIDE]),
        {"rule": "log"},
        "went unchecked",
    ),
}


def compared(model, **options):
    return pms.prequential_score(model, particles=128, **options, **QUIET)


def fitted(model, **options):
    return pms.minimum_score(pms.replace_likelihood(model, **options), block_size=1)


def build(likelihood):
    with pm.Model() as model:
        likelihood(pm.Normal("a"))
    return model


@pytest.mark.parametrize("name", CASES)
def test_one_verdict(name):
    likelihood, options, words = CASES[name]
    verdicts = []
    for route in (compared, fitted):
        try:
            with warnings.catch_warnings(action="ignore", category=pms.ScoreWarning):
                result = route(build(likelihood), **options)
            verdicts.append(("a number", *result.warnings, *result.notes))
        except pms.ScoreError as error:
            verdicts.append(("refused", str(error)))
    assert verdicts[0] == verdicts[1]
    assert verdicts[0] == ("a number",) if words is None else words in verdicts[0][1]


def test_an_undeclared_exponential_is_fitted_on_the_log_scale():
    with pytest.warns(pms.ScoreWarning, match="not declared"):
        fit = fitted(build(custom(exponential, POSITIVE)))
    assert np.exp(float(fit.estimate["a"])) == pytest.approx(2 * POSITIVE.sum() / (POSITIVE @ POSITIVE))


def test_the_brier_score_of_a_kink():
    result = pms.prequential_score(build(lambda a: pm.Laplace("y", a, 1, observed=Y)), rule="brier", start=10, **QUIET)
    a, grid = np.linspace(-3, 3, 601)[:, None], np.linspace(-15, 15, 3001)
    weights = np.exp(np.cumsum(-np.abs(Y - a), axis=1) - a**2 / 2)[:, 9:-1]
    weights /= weights.sum(axis=0)
    norms = 0.01 * ((weights.T @ stats.laplace.pdf(grid - a)) ** 2).sum(axis=1)
    assert result.score == pytest.approx(norms.sum() - 2 * (weights * stats.laplace.pdf(Y[10:] - a)).sum(), abs=0.05)
