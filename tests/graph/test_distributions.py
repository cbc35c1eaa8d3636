"""Every distribution that PyMC exports matches finite differences on its proper scale, or is refused by name."""

import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytest
import reference as ref
from scipy import special, stats

import pymc_scores as pms
from pymc_scores.graph.reading import read_model

COV, RING = np.array([[1, 0.4], [0.4, 2]]), np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)
REAL, UNIT, COUNTS = np.array([-0.8, 0.3, 1.4, 0.6]), np.array([0.2, 0.5, 0.9, 0.7]), np.array([0, 1, 3, 5])
POSITIVE, ROWS, STATES = np.exp(REAL), REAL.reshape(2, 2), np.array([0, 2, 1, 2])
NORMAL, PAIR = pm.Normal.dist(), pm.MvNormal.dist(np.zeros(2), COV)
ABOVE_A_FIFTH = (lambda y: np.log(y - 0.2), lambda z: 0.2 + np.exp(z), lambda z: z)
WITHIN_TWO = (
    lambda y: special.logit((y + 2) / 4),
    lambda z: 4 * special.expit(z) - 2,
    lambda z: special.log_expit(z) + special.log_expit(-z),
)


def entry(data, *args, term=None, **kwargs):
    return data, args, kwargs, term


# The keys are the rows of the table in docs/likelihoods.md.
CLASSES = {
    "Real line": (
        ref.hyvarinen(),
        {
            "Normal": entry(REAL),
            "StudentT": entry(REAL, 4),
            "Cauchy": entry(REAL, 0, 1),
            "Logistic": entry(REAL),
            "Gumbel": entry(REAL, 0, 1),
            "Moyal": entry(REAL),
            "ExGaussian": entry(REAL, 0, 1, nu=2),
            "SkewNormal": entry(REAL, 2),
            "SkewStudentT": entry(REAL, 2, 3),
            "VonMises": entry(REAL, 0, 2),
            "NormalMixture": entry(REAL, [0.3, 0.7], [0, 1], 1),
        },
    ),
    "Bounded on one side": (
        ref.hyvarinen("log"),
        {
            "Exponential": entry(POSITIVE, 2),
            "Gamma": entry(POSITIVE, 2, 1),
            "InverseGamma": entry(POSITIVE, 2, 1),
            "ChiSquared": entry(POSITIVE, 3),
            "LogNormal": entry(POSITIVE),
            "Lognormal": entry(POSITIVE),
            "Weibull": entry(POSITIVE, 2, 1),
            "HalfNormal": entry(POSITIVE),
            "HalfCauchy": entry(POSITIVE, 1),
            "HalfStudentT": entry(POSITIVE, 4),
            "Wald": entry(POSITIVE, 1, 2),
            "Pareto": entry(POSITIVE, 2, 0.2, term=ref.hyvarinen(ABOVE_A_FIFTH)),
        },
    ),
    "Interval": (
        ref.hyvarinen("logit"),
        {
            "Beta": entry(UNIT, 0.8, 2),
            "Kumaraswamy": entry(UNIT, 2, 3),
            "LogitNormal": entry(UNIT),
            "Uniform": entry(REAL, -2, 2, term=ref.hyvarinen(WITHIN_TWO)),
            "TruncatedNormal": entry(UNIT, lower=0, upper=1),
        },
    ),
    "Counts": (
        ref.root(),
        {
            "Poisson": entry(COUNTS, 2),
            "NegativeBinomial": entry(COUNTS, 2, 3),
            "DiscreteWeibull": entry(COUNTS, 0.8, 1.2),
            "ZeroInflatedPoisson": entry(COUNTS, 0.7, 2),
            "ZeroInflatedNegativeBinomial": entry(COUNTS, 0.7, 2, 3),
            "HurdlePoisson": entry(COUNTS, 0.7, 2),
            "HurdleNegativeBinomial": entry(COUNTS, 0.7, 2, 3),
            "Geometric": entry(COUNTS + 1, 0.3, term=ref.root(1)),
        },
    ),
    "Bounded counts": (
        ref.root(0, 5),
        {
            "Binomial": entry(COUNTS, 5, 0.4),
            "BetaBinomial": entry(COUNTS, 2, 3, 5),
            "DiscreteUniform": entry(COUNTS, 0, 5),
            "ZeroInflatedBinomial": entry(COUNTS, 0.7, 5, 0.4),
            "HyperGeometric": entry(COUNTS, 20, 8, 5),
        },
    ),
    "Categories": (
        ref.brier(range(3)),
        {
            "Bernoulli": entry(STATES % 2, 0.3, term=ref.brier([0, 1])),
            "Categorical": entry(STATES, [0.2, 0.3, 0.5]),
            "OrderedLogistic": entry(STATES, 0.2, [-1, 1]),
            "OrderedProbit": entry(STATES, 0.2, [-1, 1]),
        },
    ),
    "Multivariate rows": (
        ref.hyvarinen(),
        {
            "MvNormal": entry(ROWS, np.zeros(2), COV),
            "MvStudentT": entry(ROWS, 4, scale=COV),
        },
    ),
    "Series": (
        ref.hyvarinen(),
        {
            "AR": entry(REAL, [0.5], init_dist=NORMAL),
            "GaussianRandomWalk": entry(REAL, init_dist=NORMAL),
            "GARCH11": entry(REAL, 0.5, 0.3, 0.4, 1.0),
            "RandomWalk": entry(REAL, init_dist=NORMAL, innovation_dist=pm.StudentT.dist(4)),
            "MvGaussianRandomWalk": entry(ROWS, mu=np.zeros(2), cov=COV, init_dist=PAIR),
            "MvStudentTRandomWalk": entry(ROWS, nu=4, mu=np.zeros(2), scale=COV, init_dist=PAIR),
            "EulerMaruyama": entry(REAL, 0.5, lambda x, k: (-k * x, 1 + 0.1 * x**2), (0.5,), init_dist=NORMAL),
        },
    ),
    "One joint observation": (
        ref.hyvarinen(),
        {
            "CAR": entry(REAL, np.zeros(4), RING, 0.5, 1.0),
            "MatrixNormal": entry(ROWS, np.zeros((2, 2)), COV, colcov=COV),
            "KroneckerNormal": entry(REAL, np.zeros(4), [COV, COV], sigma=0.5),
        },
    ),
    "As their parts": (
        ref.hyvarinen("log"),
        {
            "Mixture": entry(POSITIVE, [0.5, 0.5], [pm.Gamma.dist(2, 1), pm.LogNormal.dist()]),
            "Truncated": entry(POSITIVE, pm.StudentT.dist(4), lower=0),
            "CustomDist": entry(POSITIVE, 1.0, dist=lambda rate, size: pm.Gamma.dist(2, rate, size=size)),
            "DensityDist": entry(REAL, 0.0, logp=lambda v, m: -((v - m) ** 4), term=ref.hyvarinen()),
        },
    ),
    "Shares": (
        ref.hyvarinen("log"),
        {
            "Dirichlet": entry(np.c_[UNIT, 1 - UNIT], np.array([2.0, 3.0])),
            "StickBreakingWeights": entry(np.c_[UNIT, 1 - UNIT], 2, 1),
        },
    ),
    "Log rule only": (
        'rule="log"',
        {
            "Laplace": entry(REAL, 0, 1),
            "AsymmetricLaplace": entry(REAL, 2, 0, 1),
            "Triangular": entry(UNIT),
            "Interpolated": entry(UNIT, np.linspace(0, 1, 3), np.array([0.5, 1.5, 0.5])),
            "Rice": entry(POSITIVE, 1.0),
            "PolyaGamma": entry(POSITIVE),
            "Censored": entry(REAL.clip(0), NORMAL, 0, None),
            "DiracDelta": entry(np.ones(4), 1.0),
            "HurdleGamma": entry(REAL.clip(0), 0.7, 2, 1),
            "HurdleLogNormal": entry(REAL.clip(0), 0.7, 0, 1),
            "ZeroSumNormal": entry(np.c_[REAL, -REAL]),
            "Multinomial": entry(np.c_[COUNTS, 5 - COUNTS], 5, [0.4, 0.6]),
            "DirichletMultinomial": entry(np.c_[COUNTS, 5 - COUNTS], 5, [1, 2]),
            "OrderedMultinomial": entry(np.c_[COUNTS, 5 - COUNTS], 0.2, [0.0], 5),
            "Wishart": entry(np.array([COV, 2 * COV]), 4, np.eye(2)),
            "LKJCorr": entry(np.array([np.eye(2)] * 2), n=2, eta=2),
        },
    ),
    "Refused": (
        "Flat|ICAR|Simulator",
        {
            "Flat": entry(REAL),
            "HalfFlat": entry(POSITIVE),
            "ICAR": entry(REAL, RING),
            "Simulator": entry(REAL, lambda rng, m, size: rng.normal(m, size=size), 0.0),
        },
    ),
}
PRIORS_ONLY = {"LKJCholeskyCov", "WishartBartlett"}  # helpers that cannot be observed
ABSTRACT = {"Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"}
ENTRIES = {name: (default, *rest) for default, members in CLASSES.values() for name, rest in members.items()}


def test_every_distribution_is_classified():
    assert set(pm.distributions.__all__) - ABSTRACT - PRIORS_ONLY == set(ENTRIES)


def test_the_manual_lists_the_same_classes():
    text = (Path(__file__).parents[2] / "docs" / "likelihoods.md").read_text()
    for title, (_, members) in CLASSES.items():
        (cell,) = re.findall(rf"^\| {title} \|([^|]*)\|", text, re.MULTILINE)
        assert set(re.findall(r"`(\w+)`", cell)) == set(members)


def model_of(name):
    _, data, args, kwargs, _ = ENTRIES[name]
    with pm.Model() as model:
        getattr(pm, name)("y", *args, **kwargs, observed=data)
    return model


def log_density(model):
    value = model["y"].type()
    (logp,) = pm.logprob.basic.conditional_logp({model["y"]: value}).values()
    return pytensor.function([value], logp.sum(), mode="FAST_COMPILE", allow_input_downcast=True)


@pytest.mark.parametrize("name", ENTRIES)
def test_score_or_refusal(name):
    default, data, _, _, term = ENTRIES[name]
    model, idata = model_of(name), ref.as_idata(unused=np.zeros(32))
    if isinstance(default, str):
        default = "polyagamma package" if name == "PolyaGamma" and not find_spec("polyagamma") else default
        with pytest.raises(pms.ScoreError, match=f"'y'.*({default})"):
            pms.joint_score(idata, model=model, progressbar=False)
    else:
        result = pms.joint_score(idata, model=model, progressbar=False)
        log_q = log_density(model)

        def of_amounts(y):  # its Hyvärinen score in log y is that of the shares in centred log ratios
            return log_q(y / y.sum(1, keepdims=True)) - y.shape[1] * np.log(y.sum(1)).sum()

        expected = ref.joint(term or default, of_amounts if name in CLASSES["Shares"][1] else log_q, data)
        np.testing.assert_allclose(result.pointwise["y"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name", [*CLASSES["Series"][1], *CLASSES["Shares"][1], *sorted(set(CLASSES["Log rule only"][1]) - {"PolyaGamma"})]
)
def test_one_step_log_scores_add_up_to_the_log_density(name):
    """PolyaGamma's density needs a package of its own."""
    model = model_of(name)
    result = pms.prequential_score(model, rule="log", start=0, particles=32, **ref.QUIET)
    assert result.score == pytest.approx(-log_density(model)(ENTRIES[name][1]))


def free_coordinates(name):
    """Points of the support, with the weights of a sum or of a quadrature rule."""
    line, step = np.sinh(np.linspace(-9, 9, 1500)), np.cosh(np.linspace(-9, 9, 1500)) * 18 / 1499
    unit, counts = (np.arange(1000) + 0.5) / 1000, np.arange(6)
    if name in ("Multinomial", "DirichletMultinomial", "OrderedMultinomial"):
        return np.c_[counts, 5 - counts], 1
    if name in ("Dirichlet", "StickBreakingWeights"):
        return np.c_[unit, 1 - unit], 1e-3
    if name == "ZeroSumNormal":
        return np.c_[line, -line], np.sqrt(2) * step
    if name == "LKJCorr":
        r = 2 * unit - 1  # its value is a Cholesky factor
        return np.moveaxis([[r**0, 0 * r], [r, np.sqrt(1 - r**2)]], 2, 0), 2e-3
    if ENTRIES[name][1].dtype.kind == "i":
        return np.arange(200), 1
    if name in ("VonMises", "Uniform", "Pareto", "TruncatedNormal"):
        low, width = {"VonMises": (-np.pi, 2 * np.pi), "Uniform": (-2, 4), "TruncatedNormal": (0, 1)}.get(
            name, (0.2, 0)
        )
        return (low + width * unit, width / 1000) if width else (low / (1 - unit), low / (1 - unit) ** 2 / 1000)
    return 1e-3 * np.sinh(s := np.linspace(-20, 20, 8000)), 1e-3 * np.cosh(s) * 40 / 7999


SEVERAL_COORDINATES = {
    "MvNormal": stats.multivariate_normal(cov=COV).logpdf,
    "MvStudentT": stats.multivariate_t(shape=COV, df=4).logpdf,
    "CAR": stats.multivariate_normal(cov=np.linalg.inv(2 * np.eye(4) - 0.5 * RING)).logpdf,
    "MatrixNormal": stats.matrix_normal(rowcov=COV, colcov=COV).logpdf,
    "KroneckerNormal": stats.multivariate_normal(cov=np.kron(COV, COV) + 0.25 * np.eye(4)).logpdf,
    "Wishart": lambda y: stats.wishart(4, np.eye(2)).logpdf(y.T),
}
ATOMS = {"Censored": 0.0, "DiracDelta": 1.0, "HurdleGamma": 0.0, "HurdleLogNormal": 0.0}
NOT_INTEGRATED = {*CLASSES["Refused"][1], *CLASSES["Series"][1], "PolyaGamma", "DensityDist"}


@pytest.mark.parametrize("name", sorted(set(ENTRIES) - NOT_INTEGRATED))
def test_the_normaliser_is_one(name):
    """A series adds up densities that are tested here; PolyaGamma needs another package."""

    def ours(values):
        _, _, args, kwargs, _ = ENTRIES[name]
        with pm.Model() as model:
            getattr(pm, name)("y", *args, **kwargs, observed=values)
        (observed,) = read_model(model, None, 100).observed
        return observed.logp.eval({observed.value: observed.data}, mode="FAST_COMPILE")

    if name in SEVERAL_COORDINATES:
        assert np.sum(ours(ENTRIES[name][1])) == pytest.approx(np.sum(SEVERAL_COORDINATES[name](ENTRIES[name][1])))
        return
    points, weights = free_coordinates(name)
    with np.errstate(all="ignore"):
        mass = np.nansum(np.exp(ours(points)) * weights)
    assert mass + (np.exp(ours(np.full(2, ATOMS[name]))[0]) if name in ATOMS else 0) == pytest.approx(1, abs=5e-3)
