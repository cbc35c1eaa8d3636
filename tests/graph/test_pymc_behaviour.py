"""Corners of PyMC whose graphs are not what they seem."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import reference as ref
import xarray as xr
from pytensor.graph.op import Op
from reference import QUIET
from scipy import sparse, special, stats

import pymc_scores as pms

RNG = np.random.default_rng(0)
Y, ANGLES, COUNTS = RNG.normal(size=30), RNG.vonmises(0.5, 2, 30), RNG.poisson(3, 30).clip(1, 4)
LOOPS = np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0) + np.diag([1.0, 0, 2, 0])
CAR = stats.multivariate_normal(np.zeros(4), np.linalg.inv(1.5 * (np.diag(LOOPS.sum(0)) - 0.6 * LOOPS)))


def with_normal_prior(logp):
    return ref.Grid(lambda v, a: ref.total(logp(v, a)) - a**2 / 2, a=(-5, 5, 1001))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_car_has_its_constant_and_its_self_loops(form):
    y = CAR.rvs(6, random_state=0)
    with pm.Model():
        pm.CAR("y", np.zeros(4), form(LOOPS), 0.6, 1.5, observed=y)
        logged = pms.prequential_score(rule="log", start=0, particles=32, **QUIET)
        local = pms.joint_score(ref.as_idata(unused=np.zeros(32)), progressbar=False)
    assert logged.score == pytest.approx(-CAR.logpdf(y).sum())
    assert local.score == pytest.approx(pms.exact.gaussian_score(y, 0, np.linalg.inv(CAR.cov)).sum())
    dist = pm.CAR.dist(np.zeros(4), form(LOOPS), 0.6, 1.5)
    np.testing.assert_allclose(pms.score(dist, y, rule="log").eval(mode="FAST_COMPILE"), -CAR.logpdf(y))


def test_bounds_are_transposed_with_their_variable():
    lower, y = np.array([-3.0, -1.0, 0.0]), RNG.uniform(0.1, 2, (3, 3))
    with pm.Model(coords={"g": range(3), "r": range(3)}):
        bound, observed = pmd.as_xtensor(lower, dims=("g",)), xr.DataArray(y, dims=("g", "r"))
        pmd.TruncatedNormal("y", 0.0, 1.0, lower=bound, observed=observed, dims=("g", "r"))
        result = pms.joint_score(ref.as_idata(unused=np.zeros(32)), progressbar=False)
    gap = y - lower[:, None]
    np.testing.assert_allclose(result.pointwise["y"], (1 - y * gap) ** 2 - 2 * gap * (y + gap))


def test_a_drift_with_a_jump_spoils_the_joint_score_only():
    def sde(x, a):
        return pt.where(x > 0, -a, a), 1.0

    with pm.Model():
        pm.EulerMaruyama("y", 1.0, sde, (pm.Normal("a"),), init_dist=pm.Normal.dist(), observed=Y)
        grid = with_normal_prior(lambda v, a: -((np.diff(v) + a * np.sign(v[:-1])) ** 2) / 2)
        with pytest.raises(pms.ScoreError, match="'y' depends on its own past values through a kink or a jump"):
            pms.joint_score(grid.draws(Y), progressbar=False)
        result = pms.prequential_score(start=5, **QUIET)
    ref.assert_matches(result, ref.prequential(ref.hyvarinen(), grid, Y, 5))


@pytest.mark.parametrize("family", [pm.Logistic, pm.Cauchy, pm.Gumbel, pm.Laplace])
def test_a_cdf_in_a_potential_must_be_labelled(family):
    with pm.Model(), pytest.raises(pms.ScoreError, match="'extra' holds data or a tail probability"):
        a = pm.Normal("a")
        pm.Normal("y", a, observed=Y)
        pm.Potential("extra", 7 * pm.logcdf(family.dist(a, 1), 0.5))
        pms.prequential_score(**QUIET)


@pytest.mark.parametrize("name", ["licensing_prior", "census", "survival_prior"])
def test_a_prior_is_not_refused_for_its_name(name):
    with pm.Model():
        a = pm.Flat("a")
        pm.Normal("y", a, observed=Y)
        pm.Potential(name, -(a**2) / 2)
        result = pms.prequential_score(start=3, particles=256, **QUIET)
    assert result.score == pytest.approx(
        pms.exact.linear_score(np.ones(30), Y, sigma=1, prior_cov=1, start=3).score, abs=0.1
    )


@pytest.mark.skipif(not hasattr(pmd, "VonMises"), reason="PyMC 6.3 does not have it")
def test_a_von_mises_prior_with_dims():
    with pm.Model(coords={"row": range(30)}):
        pmd.VonMises("y", pmd.VonMises("a", 0, 1), 2, observed=xr.DataArray(ANGLES, dims="row"), dims="row")
        result = pms.prequential_score(start=5, **QUIET)
    grid = ref.Grid(lambda v, a: ref.total(2 * np.cos(v - a)) + np.cos(a), a=(-np.pi, np.pi, 401))
    ref.assert_matches(result, ref.prequential(ref.hyvarinen(), grid, ANGLES, 5))


def test_von_mises_with_uniform_contamination():
    with pm.Model():
        parts = [pm.VonMises.dist(pm.Normal("a"), 2), pm.Uniform.dist(-np.pi, np.pi)]
        pm.Mixture("y", [0.8, 0.2], parts, observed=ANGLES)
        result = pms.prequential_score(start=8, **QUIET)
    grid = with_normal_prior(lambda v, a: np.log(0.8 * np.exp(2 * np.cos(v - a)) / special.i0(2) + 0.2))
    ref.assert_matches(result, ref.prequential(ref.hyvarinen(), grid, ANGLES, 8))


def test_a_censored_poisson_is_a_finite_pmf():
    with pm.Model():
        pm.Censored("y", pm.Poisson.dist(pt.exp(pm.Normal("a"))), lower=1, upper=4, observed=COUNTS)
        result = pms.prequential_score(start=10, particles=256, **QUIET)

    def logp(v, a):
        d = stats.poisson(np.exp(a))
        return np.select([v == 1, v == 4], [d.logcdf(1), d.logsf(3)], d.logpmf(v))

    ref.assert_matches(result, ref.prequential(ref.root(1, 4), with_normal_prior(logp), COUNTS, 10))


def test_a_custom_density_without_a_second_derivative():
    y = stats.rice.rvs(1, size=30, random_state=0)
    with pm.Model():
        pm.CustomDist(
            "y", pm.Normal("a"), logp=lambda v, a: pm.logp(pm.Rice.dist(nu=1, sigma=pt.exp(a)), v), observed=y
        )
        with pytest.raises(pms.ScoreError, match="'y'.*second derivative.*rule=.log."):
            pms.prequential_score(support="positive", **QUIET)
        result = pms.prequential_score(rule="log", start=10, particles=256, **QUIET)
    grid = with_normal_prior(lambda v, a: stats.rice.logpdf(v, np.exp(-a), scale=np.exp(a)))
    assert result.score == pytest.approx(grid(y[:10]) - grid(y), abs=0.1)


class Failing(Op):
    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        raise KeyError("no such table")


def test_any_other_failure_names_the_variable():
    with pm.Model(), pytest.raises(pms.ScoreError, match="'y' could not be evaluated.*no such table"):
        pm.Normal("y", Failing()(pm.Normal("a")), observed=Y)
        pms.joint_score(ref.as_idata(a=Y[:8].repeat(4)), progressbar=False)
