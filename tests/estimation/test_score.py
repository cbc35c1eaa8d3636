"""pms.score against formulas, quadrature and brute force."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from scipy import integrate, sparse, special, stats

import pymc_scores as pms
from pymc_scores.estimation.scoring import symbolic_score
from pymc_scores.rules import CentralDifference, Conditional

Y = np.array([-1.0, 0.5, 3.0])
P = np.array([0.1, 0.45, 0.8])


def compiled(inputs, outputs):
    """PyTensor's own Python code, after the rewrites that PyMC applies to a log density."""
    mode = pytensor.Mode("py", "fast_compile").including("canonicalize", "stabilize")
    return pm.compile(inputs, outputs, mode=mode)


def value(graph):
    return compiled([], [graph])()[0]


def scored(*args, **kwargs):
    return value(pms.score(*args, **kwargs))


def by_differences(log_q, y, h=1e-4):
    """Equation 2, with each derivative by central differences."""
    steps = h * np.eye(y.size).reshape(-1, *y.shape)
    above, below = (np.array([log_q(y + sign * step) for step in steps]) for sign in (1, -1))
    return np.sum(2 * (above + below - 2 * log_q(y)) / h**2 + ((above - below) / (2 * h)) ** 2)


def test_hyvarinen_score_of_a_normal_and_of_a_kernel():
    np.testing.assert_allclose(scored(pm.Normal.dist(1, 2), Y), (Y - 1) ** 2 / 16 - 0.5)
    np.testing.assert_allclose(scored(lambda v: 5 - v**4, Y), 16 * Y**6 - 24 * Y**2)


@pytest.mark.parametrize("size", [3, 12])
def test_multivariate_normal(size):
    rng = np.random.default_rng(0)
    root, y = rng.normal(size=(size, size)), rng.normal(size=(4, size))
    precision = root @ root.T + np.eye(size)
    expected = ((y @ precision) ** 2).sum(axis=1) - 2 * np.trace(precision)
    np.testing.assert_allclose(scored(pm.MvNormal.dist(np.zeros(size), tau=precision), y), expected)
    np.testing.assert_allclose(scored(lambda v: -((v @ precision) * v).sum(-1) / 2, y), expected)


def test_symbolic_parameters_and_values():
    mu, y, precision = pt.dvector("mu"), pt.dmatrix("y"), pt.dmatrix("precision")
    total = pms.score(lambda v: -(((v - mu) @ precision) * (v - mu)).sum(-1) / 2, y).sum()
    data, matrix = np.array([[1.0, 2.0], [0.0, -1.0]]), np.array([[2.0, 0.5], [0.5, 1.0]])
    (gradient,) = compiled([mu, y, precision], [pt.grad(total, mu)])(np.zeros(2), data, matrix)
    np.testing.assert_allclose(gradient, -2 * data.sum(axis=0) @ matrix @ matrix)


def test_a_value_is_broadcast_against_its_distributions():
    np.testing.assert_allclose(scored(pm.Normal.dist(Y, 1), 0.5), (0.5 - Y) ** 2 - 2)
    np.testing.assert_allclose(scored(pm.Normal.dist(Y, 1), P[:, None]), (P[:, None] - Y) ** 2 - 2)


@pytest.mark.parametrize(
    ("dist", "options", "log_q", "z"),
    [
        (pm.Gamma.dist(2, 3), {}, lambda z: 2 * z - 3 * np.exp(z), np.log(P)),
        (lambda v: pt.log(v) - 3 * v, {"support": "positive"}, lambda z: 2 * z - 3 * np.exp(z), np.log(P)),
        (pm.Beta.dist(2, 3), {}, lambda z: 2 * z - 5 * np.logaddexp(0, z), special.logit(P)),
        (
            pm.Normal.dist(),
            {"transform": pm.distributions.transforms.log},
            lambda z: z - np.exp(2 * z) / 2,
            np.log(P),
        ),
        (pm.TruncatedNormal.dist(0, 1, upper=2), {}, lambda z: z - (2 - np.exp(z)) ** 2 / 2, np.log(2 - P)),
        (pt.exp(pm.Normal.dist(1, 1)), {"support": "positive"}, lambda z: -((z - 1) ** 2) / 2, np.log(P)),
        (pm.VonMises.dist(1, 2), {}, lambda z: 2 * np.cos(z - 1), P),
        (
            lambda v: pm.logp(pm.VonMises.dist(1, 2), v),
            {"support": "circular"},
            lambda z: 2 * np.cos(z - 1),
            P,
        ),
    ],
)
def test_bounded_supports_are_scored_on_the_real_line(dist, options, log_q, z):
    assert scored(dist, P, **options).sum() == pytest.approx(by_differences(lambda z: log_q(z).sum(), z), abs=1e-5)


EDGES = np.random.default_rng(0).integers(12, size=(2, 30))  # with loops and repeats
LINKS = sparse.coo_matrix((np.linspace(0.1, 0.5, 30), tuple(EDGES)), (12, 12))
FIELDS = {
    "chain": lambda v: -pt.sum(v**2) + 0.4 * pt.dot(v[1:] - 1, (v - 1)[:-1]),
    "ring": lambda v: -pt.sum(v**4) + pt.sum(pt.cos(v - pt.roll(v, 1))) / 3,
    "padded": lambda v: pt.sum(v * (pt.concatenate([[2.0], v[:-1]]) + pt.pad(v, 1)[2:]) - 3 * v**2),
    "edges": lambda v: -pt.sum((v[EDGES[0]] - v[EDGES[1]] / 2) ** 2) / 5,
    "lattice": lambda v: pt.sum(v.reshape((3, 4))[1:] * v.reshape((3, 4))[:-1]) - v @ v,
    "second differences": lambda v: -pt.sum(pt.diff(v, 2) ** 2) / 5,
    "sparse rows": lambda v: -v @ pytensor.sparse.dot(LINKS.tocsr(), v),
    "sparse columns": lambda v: -pytensor.sparse.dot(v, LINKS.tocsc()) @ pt.sin(v),
    "all with all": lambda v: -pt.log1p(pt.sum(v**2)),
}


@pytest.mark.parametrize("field", FIELDS)
def test_dependent_coordinates_match_brute_force(field):
    v, rng = pt.dvector("v", shape=(12,)), np.random.default_rng(1)
    function = compiled([v], [FIELDS[field](v)])
    y, spins = rng.normal(size=12), rng.choice([-1, 0, 2], 12)
    assert scored(FIELDS[field], y) == pytest.approx(by_differences(lambda y: function(y)[0], y), abs=1e-4)

    changed = np.array([[function(np.where(np.arange(12) == i, s, spins))[0] for s in (-1, 0, 2)] for i in range(12)])
    pseudo = (special.logsumexp(changed, axis=1) - function(spins)[0]).sum()
    assert scored(FIELDS[field], spins, rule=Conditional("log", states=(2, 0, -1))) == pytest.approx(pseudo)


def test_potts_conditionals_under_each_rule():
    rng = np.random.default_rng(2)
    y, field = rng.integers(3, size=40), np.array([0.0, 0.3, -0.2])

    def potts(v):
        return 0.7 * pt.eq(v[1:], v[:-1]).sum() + pt.as_tensor(field)[v].sum()

    padded = np.pad(y, 1, constant_values=-1)[:, None]
    q = special.softmax(field + 0.7 * (padded[2:] == range(3)) + 0.7 * (padded[:-2] == range(3)), axis=1)
    own, r = q[range(40), y], np.pad(q[:, 1:] / q[:, :-1] - 1, ((0, 0), (1, 1)))
    here, below = r[range(40), y + 1], r[range(40), y]
    expected = {
        "log": -np.log(own),
        "brier": (q**2).sum(1) - 2 * own,
        "hyvarinen": 2 * (here - below) + here**2,
    }
    for rule, terms in expected.items():
        assert scored(potts, y, rule=Conditional(rule, states=range(3))) == pytest.approx(terms.sum())


def test_continuous_conditionals_by_quadrature():
    y = 500 + np.random.default_rng(3).normal(size=30)
    mean = 500 + 0.3 * np.convolve(y - 500, [1, 0, 1], "same")

    def chain(v):
        return -pt.sum((v - 500) ** 2) + 0.6 * pt.sum((v[1:] - 500) * (v[:-1] - 500))

    q = stats.norm.pdf(y, mean, 0.5**0.5)
    assert scored(chain, y, rule=Conditional("log")) == pytest.approx(-np.log(q).sum())
    assert scored(chain, y, rule=Conditional("brier")) == pytest.approx(np.sum((2 * np.pi) ** -0.5 - 2 * q))


def test_an_irregular_sparse_matrix_needs_few_hessian_products():
    rng = np.random.default_rng(4)
    links = sparse.random(3000, 3000, 5e-4, rng=rng)
    precision, y = (links + links.T + 9 * sparse.eye(3000)).tocsr(), rng.normal(size=3000)

    def field(v):
        return -v @ pytensor.sparse.structured_dot(precision, v[:, None])[:, 0] / 2

    built = symbolic_score("y", field, y, "auto", "auto", None)
    assert built.scoring.colours.max() < 15
    assert value(built.by_observation) == pytest.approx(np.sum((precision @ y) ** 2) - 2 * precision.trace())


@pytest.mark.parametrize(
    ("dist", "frozen"),
    [
        (pm.Normal.dist(1, 2), stats.norm(1, 2)),
        (pm.Beta.dist(2, 3), stats.beta(2, 3)),
        (pm.Cauchy.dist(1, 2), stats.cauchy(1, 2)),
        (pm.Exponential.dist(3), stats.expon(scale=1 / 3)),
        (pm.Gamma.dist(2, 3), stats.gamma(2, scale=1 / 3)),
        (pm.Laplace.dist(0, 2), stats.laplace(0, 2)),
        (pm.LogNormal.dist(0.2, 0.7), stats.lognorm(0.7, scale=np.exp(0.2))),
        (pm.StudentT.dist(3, mu=1, sigma=2), stats.t(3, 1, 2)),
        (pm.Uniform.dist(-1, 3), stats.uniform(-1, 4)),
        (pm.Gumbel.dist(40, 0.5), stats.gumbel_r(40, 0.5)),
        (pm.Weibull.dist(1.5, 2), stats.weibull_min(1.5, scale=2)),
        (pm.HalfCauchy.dist(2), stats.halfcauchy(0, 2)),
    ],
)
def test_brier_score_matches_quadrature(dist, frozen):
    norm = integrate.quad(lambda p: frozen.pdf(frozen.ppf(p)), 0, 1)[0]
    np.testing.assert_allclose(scored(dist, P, rule="brier"), norm - 2 * frozen.pdf(P), rtol=1e-6, atol=1e-8)


def test_brier_score_of_a_mixture_and_of_a_vector():
    norm = (0.3**2 + 0.7**2) * stats.norm.pdf(0, 0, 2**0.5)
    density = 0.3 * stats.norm.pdf(Y, 0) + 0.7 * stats.norm.pdf(Y, 25)
    mixture = pm.NormalMixture.dist([0.3, 0.7], [0.0, 25.0], [1.0, 1.0])
    np.testing.assert_allclose(scored(mixture, Y, rule="brier"), norm - 2 * density)
    cov = np.eye(3) + 0.5
    expected = stats.multivariate_normal.pdf(0 * Y, cov=2 * cov) - 2 * stats.multivariate_normal.pdf(Y, cov=cov)
    assert scored(pm.MvNormal.dist(0 * Y, cov), Y, rule="brier") == pytest.approx(expected)


def test_rules_for_discrete_data():
    y = np.array([0, 1, 4])
    here, below = 3 / (y + 1) - 1, np.where(y > 0, 3 / np.maximum(y, 1) - 1, 0)
    np.testing.assert_allclose(scored(pm.Poisson.dist(3), y, rule="hyvarinen"), 2 * (here - below) + here**2)
    np.testing.assert_allclose(
        scored(pm.Poisson.dist(3), y), 4 * (np.sqrt(3 * (y + 1)) + np.sqrt(y**3 / 3) - 2 * y - 1)
    )
    np.testing.assert_allclose(
        scored(pm.Poisson.dist(3), y, rule="brier"), special.ive(0, 6) - 2 * stats.poisson.pmf(y, 3)
    )
    c = np.pad(
        [
            (stats.binom.pmf(k + 1, 4, 0.3) - stats.binom.pmf(k - 1, 4, 0.3)) / stats.binom.pmf(k, 4, 0.3) / 2
            for k in (1, 2, 3)
        ],
        2,
    )
    np.testing.assert_allclose(
        scored(pm.Binomial.dist(4, 0.3), y, rule=CentralDifference()), c[y + 2] - c[y] + c[y + 1] ** 2
    )
    for dist, support in [(pm.Bernoulli.dist(0.2), None), (lambda v: v * np.log(0.25), range(2))]:
        np.testing.assert_allclose(scored(dist, [0, 1], support=support), [0.68 - 1.6, 0.68 - 0.4])


@pytest.mark.parametrize(
    "data", [pd.Series([-1, 2], dtype="Int64"), np.float32([-1, 2]), np.ma.array([-1, 2]), [-1, 2]]
)
def test_containers_and_dtypes_make_no_difference(data):
    np.testing.assert_array_equal(
        scored(lambda v: -(v**2) / 6, data, support="real"),
        scored(lambda v: -(v**2) / 6, np.array([-1.0, 2.0]), support="real"),
    )


def test_invalid_parameters_cost_infinity():
    assert np.isposinf(scored(pm.Normal.dist(0, pytensor.shared(-1.0)), Y)).all()


def test_a_smooth_density_with_branches_is_accepted():
    huber = scored(lambda v: -pt.where(abs(v) < 2, v**2 / 2, 2 * abs(v) - 2), Y)
    np.testing.assert_allclose(huber, [-1, -1.75, 4])


@pytest.mark.parametrize(
    ("dist", "data", "options", "cause"),
    [
        (pm.Gamma.dist(2, 1), Y, {}, "outside its support"),
        (pm.Poisson.dist(2), P, {}, "outside its support"),
        (lambda v: pt.cos(v), [10.0, 200.0], {"support": "circular"}, "radians"),
        (lambda v: -(v**2) + v, P, {"support": "circular"}, "differs at"),
        (pm.Normal.dist(), [1.0, np.nan], {}, "missing"),
        (pm.Normal.dist(), np.ma.masked_equal(Y, 3), {}, "masked"),
        (pm.Normal.dist(), Y, {"transform": "log"}, "domain"),
        (pm.Laplace.dist(0, 1), Y, {}, "kink"),
        (lambda v: -abs(v - 0.1), Y, {}, "kink"),
        (lambda v: -pt.sum(abs(pt.diff(v))) - v @ v, Y, {}, "kink"),
        (lambda v: pt.where(v > 1, -1.0, 0.0) - v**2, Y, {}, "jump"),
        (lambda v: pt.where(pt.eq(v, 0.5), -1.0, -(v**2)), Y, {}, "atom"),
        (lambda v: pt.log(v + 2) - v, Y, {}, "support"),
        (pm.Censored.dist(pm.Normal.dist(), -1, 3), Y, {}, "atom"),
        (pm.Censored.dist(pm.Normal.dist(), -1, 3), Y, {"rule": "brier"}, "atom"),
        (lambda v: pt.as_tensor(Y), Y, {}, "does not depend"),
        (lambda v: pt.zeros_like(v) + 1, Y, {"support": "real"}, "does not depend"),
        (lambda v: -(v[1:] ** 2), Y, {}, "shape"),
        (lambda v: -(v[:, None] ** 2), Y, {}, "shape"),
        (lambda v: -((v - pt.roll(v, 1)) ** 2), Y, {}, "coupled"),
        (lambda v: stats.norm.logpdf(v), Y, {}, "PyTensor"),
        (lambda v: -(v**2), Y, {"rule": "log"}, "normalising constant"),
        (lambda v: -(v**2), Y, {"rule": "brier"}, "normalising constant"),
        (lambda v: -v, [1, 2], {"rule": "log", "support": "counts"}, "infinitely many"),
        (pm.CustomDist.dist(logp=lambda v: -(v**2)), Y, {"rule": "log"}, "integrate to 1"),
        (pm.Poisson.dist(2), [1, 2], {"rule": "logcosh"}, "discrete"),
        (pm.Normal.dist(), Y, {"rule": CentralDifference()}, "counts"),
        (pm.Normal.dist(), P, {"rule": "brier", "transform": "log"}, "own scale"),
        (pm.VonMises.dist(0, 1), Y, {"rule": pms.rules.KeyLocal(lambda y, u: y - u**2)}, "period"),
        (pm.Normal, Y, {}, "dist"),
        (lambda v: -pt.log1p(v @ v), np.linspace(-1, 1, 6000), {}, "limit"),
    ],
)
def test_bad_input_is_refused_with_its_cause(dist, data, options, cause):
    with pytest.raises(pms.ScoreError, match=cause):
        pms.score(dist, data, **options)


@pytest.mark.parametrize(
    ("dist", "data", "options", "doubt"),
    [
        (lambda v: pt.log(v) - v, P, {}, "all positive"),
        (lambda v: -(v**2), [-1, 2], {}, "all integers"),
        (pm.Exponential.dist(1), P, {"transform": None}, "has an end"),
    ],
)
def test_a_doubtful_support_gets_a_warning(dist, data, options, doubt):
    with pytest.warns(pms.ScoreWarning, match=doubt):
        pms.score(dist, data, **options)
