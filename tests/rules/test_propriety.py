"""Every rule's expected score is least at the truth, and the local ones ignore a constant factor."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_scores as pms

seeded = settings(derandomize=True, max_examples=15, deadline=None, database=None)
pairs = st.tuples(st.floats(1.0, 3.0), st.floats(1.0, 3.0))


def compiled(inputs, outputs):
    return pytensor.function(inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore")


class SquareRoot(pms.rules.RatioRule):
    offsets = (-1, 1)

    def score(self, y, ratio, inside):
        return sum(pt.where(inside[k], pt.sqrt(ratio[k]), 0) for k in self.offsets)


RULES = {
    "hyvarinen": "hyvarinen",
    "logcosh": "logcosh",
    "keylocal": pms.rules.KeyLocal(lambda y, u: -(2 + pt.sin(y)) * pt.sqrt(1 + u**2)),
    "brier": "brier",
    "log": "log",
    "conditional": pms.rules.Conditional("brier"),
    "central": pms.rules.CentralDifference(),
    "root": "root",
    "own": SquareRoot(),
}
LINE, ANGLES = np.linspace(-30, 30, 601), (np.arange(200) + 0.5) * np.pi / 100 - np.pi
POSITIVE, UNIT = np.exp(np.linspace(-20, 5, 501)), special.expit(LINE)

# The distribution, nodes, and the true mass at each node up to a constant.
FAMILIES = {
    "real": (lambda a, b: pm.Logistic.dist(a, b / 2), LINE, lambda a, b: stats.logistic.pdf(LINE, a, b / 2)),
    "positive": (pm.Gamma.dist, POSITIVE, lambda a, b: stats.gamma.pdf(POSITIVE, a, scale=1 / b) * POSITIVE),
    "unit": (pm.Beta.dist, UNIT, lambda a, b: stats.beta.pdf(UNIT, a, b) * UNIT * (1 - UNIT)),
    "circular": (pm.VonMises.dist, ANGLES, lambda a, b: stats.vonmises.pdf(ANGLES, b, a)),
    "counts": (
        pm.NegativeBinomial.dist,
        np.arange(120),
        lambda a, b: stats.nbinom.pmf(np.arange(120), b, b / (a + b)),
    ),
    "finite": (
        lambda a, b: pm.BetaBinomial.dist(n=7, alpha=a, beta=b),
        np.arange(8),
        lambda a, b: stats.betabinom.pmf(np.arange(8), 7, a, b),
    ),
}
CASES = [
    *[
        (f, r)
        for f in ("real", "positive", "unit", "circular")
        for r in ("hyvarinen", "logcosh", "keylocal", "brier", "log")
    ],
    *[(f, r) for f in ("counts", "finite") for r in ("hyvarinen", "root", "central", "own", "brier", "log")],
    ("circular", "conditional"),
    ("finite", "conditional"),
]


@cache
def scores_at_nodes(family, rule):
    a, b = pt.dscalars("a", "b")
    dist, nodes, _ = FAMILIES[family]
    return compiled([a, b], [pms.score(dist(a, b), nodes, rule=RULES[rule])])


@pytest.mark.parametrize(("family", "rule"), CASES)
@seeded
@given(truth=pairs, other=pairs)
def test_the_expected_score_is_least_at_the_truth(family, rule, truth, other):
    assume(np.abs(np.subtract(truth, other)).max() > 0.1)
    mass = FAMILIES[family][2](*truth)

    def expected(theta):
        return np.average(scores_at_nodes(family, rule)(*theta)[0], weights=mass)

    nearby = np.add(truth, 0.02 * np.sign(np.subtract(other, truth)))
    assert expected(truth) < min(expected(other), expected(nearby))


@cache
def scores_with_a_factor(support, rule):
    constant = pt.dscalar("constant")
    y = np.arange(4) if support == "counts" else np.array([0.2, 0.5, 0.9])
    score = pms.score(lambda v: constant + pt.cos(v) - pt.sin(v) ** 2, y, rule=RULES[rule], support=support)
    return compiled([constant], [score])


@pytest.mark.parametrize(
    ("support", "rule"),
    [
        *[(s, r) for s in ("real", "positive", "unit", "circular") for r in ("hyvarinen", "logcosh", "keylocal")],
        *[("counts", r) for r in ("hyvarinen", "central")],
        ("unit", "conditional"),
    ],
)
@seeded
@given(constant=st.floats(-1e3, 1e3))
def test_a_constant_factor_changes_nothing(support, rule, constant):
    scores = scores_with_a_factor(support, rule)
    np.testing.assert_allclose(scores(constant)[0], scores(0.0)[0], rtol=1e-8, atol=1e-9)


def test_key_local_contains_the_named_rules():
    def scores(rule):
        return compiled([], [pms.score(pm.StudentT.dist(4, mu=1), [-3.0, 0.2, 8.0], rule=rule)])()[0]

    np.testing.assert_allclose(scores(pms.rules.KeyLocal(lambda y, u: -(u**2))), scores("hyvarinen"))
    np.testing.assert_allclose(scores(pms.rules.KeyLocal(lambda y, u: -pt.log(pt.cosh(u)))), scores("logcosh"))
    with pytest.raises(pms.ScoreError, match="concave"):
        scores(pms.rules.KeyLocal(lambda y, u: u**2))


def test_a_changed_rule_does_not_keep_its_parents_name():
    class Doubled(pms.rules.Hyvarinen):
        def score(self, y, u, du):
            return 2 * super().score(y, u, du)

    assert Doubled().name == "Doubled()"


@pytest.mark.parametrize("states", [[1], [1, 1], "ab", 3, [0, np.nan]])
def test_states_must_be_distinct_numbers(states):
    with pytest.raises(pms.ScoreError, match="distinct"):
        pms.rules.Conditional("log", states=states)
