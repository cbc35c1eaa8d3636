"""Sub-models whose fit is a least-squares problem: normal linear models, and Wald's statistic for a ScorePotential."""

from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from scipy.linalg import solve_triangular

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import vectorised
from pymc_scores.errors import ScoreError
from pymc_scores.estimation.sandwich import Sandwich
from pymc_scores.exact.design import independent
from pymc_scores.exact.zellner import over_g
from pymc_scores.graph.certificate import random_points
from pymc_scores.graph.factors import Factors
from pymc_scores.graph.families import family
from pymc_scores.graph.operations import depends_on
from pymc_scores.marginalise.gaussian import mean_and_noise, sole_normal
from pymc_scores.subsets.family import ALIASED, NO_FIT, Family, Fits, not_a_term
from pymc_scores.subsets.terms import Element, Terms


@dataclass(frozen=True, eq=False)
class Quadratic(Family):
    """`factor` is the triangular factor of the terms' columns, each of length 1, and then of the response.

    The kept coefficients are fitted first. All are `centre` + [z, u]·`basis`, for the terms' coefficients z, and an
    error u in the kept ones that is a standard Normal in units of the noise.
    """

    factor: np.ndarray
    residual_degrees: int | None  # of the smallest model, if the noise is unknown
    most_listed, averaged = 2**17, 4000

    def fit(self, masks: np.ndarray, with_moments: bool = False) -> Fits:
        columns, target = masks[:, self.owners], self.factor[:, -1]
        (count, p), sizes = columns.shape, columns.sum(axis=1)
        rss, ranks = np.empty(count), sizes.copy()
        mean, covariance = np.zeros((count, len(self.basis))), np.zeros((count * with_moments, *[len(self.basis)] * 2))
        for size in np.unique(sizes):
            alike = np.flatnonzero(sizes == size)
            chosen = np.nonzero(columns[alike])[1].reshape(len(alike), size)
            X = self.factor.T[chosen].mT
            if self.is_full_rank and not with_moments:
                both = np.concatenate([X, np.broadcast_to(target[:, None], (len(alike), len(target), 1))], axis=2)
                rss[alike] = np.linalg.qr(both, "r")[:, size, size] ** 2
                continue
            left, values, right = np.linalg.svd(X, full_matrices=False)
            inverse = np.where(values > ALIASED, 1 / np.maximum(values, ALIASED), 0)
            root = right * inverse[:, :, None]
            mean[alike[:, None], chosen] = estimate = np.vecdot(root.mT, (target @ left)[:, None])
            rss[alike], ranks[alike] = (
                ((target - (X @ estimate[..., None])[..., 0]) ** 2).sum(axis=1),
                (inverse > 0).sum(axis=1),
            )
            if with_moments:
                covariance[alike[:, None, None], chosen[:, :, None], chosen[:, None]] = root.mT @ root
        total, degrees = target @ target, self.residual_degrees
        is_exact = np.zeros(count, bool) if degrees is None else (ranks >= degrees) | (rss < 1e-24 * total)
        log_bf, shrinkage, spread = over_g(
            self.n_obs or self.n, ranks, np.where(is_exact, 1, rss / total) if degrees else total - rss, degrees
        )
        if with_moments:
            covariance[:, p:, p:] = np.eye(len(self.basis) - p)
            covariance *= ((total - shrinkage * (total - rss)) / max(degrees - 2, 1))[:, None, None] if degrees else 1
        return Fits(np.where(is_exact, -np.inf, log_bf), NO_FIT * is_exact, shrinkage, spread, mean, covariance)

    @property
    def is_full_rank(self) -> bool:
        return len(self.factor) > len(self.owners) and bool(np.abs(self.factor.diagonal()[:-1]).min() > ALIASED)


def least_squares(
    X: np.ndarray, y: np.ndarray, elements: list[Element], terms: Terms, n: int, is_noise_known: bool
) -> Quadratic:
    """X has a column for each of the `elements`."""
    searched = [elements.index(element) for own in terms.elements for element in own]
    sizes, others = np.maximum(np.linalg.norm(X, axis=0), 1e-300), np.delete(np.arange(len(elements)), searched)
    kept = others[independent(X[:, others] / sizes[others])]
    q, r = np.linalg.qr(X[:, kept])
    both = np.column_stack([X[:, searched], y])
    shifts, both = solve_triangular(r, q.T @ both), both - q @ (q.T @ both)
    lengths = np.linalg.norm(both[:, :-1], axis=0)
    scales = np.where(lengths > 1e-11 * sizes[searched], 1 / np.maximum(lengths, 1e-300), 0)  # or it is a kept column
    centre, basis = np.zeros(len(elements)), np.zeros((len(searched) + len(kept), len(elements)))
    centre[kept], basis[range(len(searched)), searched] = shifts[:, -1], scales
    basis[:, kept] = np.vstack([-shifts[:, :-1].T * scales[:, None], solve_triangular(r, np.eye(len(kept))).T])
    if not is_noise_known and np.linalg.norm(both[:, -1]) <= 1e-12 * np.linalg.norm(y):
        raise ScoreError("The kept terms fit the data exactly, so nothing is left to explain. Keep fewer.")
    factor = np.linalg.qr(np.vstack([both * np.append(scales, 1), np.zeros(len(scales) + 1)]), "r")
    method = "Zellner and Siow's, for a normal linear model"
    return Quadratic(
        Family.owners_of(terms), n, elements, centre, basis, method, factor, None if is_noise_known else n - len(kept)
    )


def linear_model(factors: Factors, terms: Terms) -> Quadratic | None:
    """None unless the mean is linear in its parameters, and the noise is known but for at most one factor."""
    if (o := sole_normal(factors)) is None or any(p.role == "latent" for p in factors.parameters):
        return None
    (mean, noise), points = mean_and_noise(o), random_points(factors)
    free = [p for p in factors.parameters if depends_on([mean], p.value)]
    if depends_on([noise], *(p.value for p in free)) or not set(terms.variables) <= {p.name for p in free}:
        return None
    ends = np.cumsum([0, *(p.initial.size for p in free)])
    probes = np.vstack(
        [np.zeros(ends[-1]), np.eye(ends[-1]), np.random.default_rng(0).normal(size=(2, ends[-1])) * [[1], [100]]]
    )
    batches = {
        p.value: pt.constant(probes[:, a:b].reshape(-1, *p.initial.shape).astype(p.value.dtype))
        for p, a, b in zip(free, ends, ends[1:])
    }
    (levels,) = evaluate(vectorised([mean], batches), points[0])
    X, sds = (levels[1:-2] - levels[0]).T, np.array([evaluate([noise], point)[0] for point in points], float)
    misses = np.abs(probes[-2:] @ X.T + levels[0] - levels[-2:])
    if not (
        (misses <= 1e-6 * (np.abs(probes[-2:]) @ np.abs(X.T) + np.abs(levels[0]))).all()
        and np.allclose(sds[0] / sds[1], sds[0, 0] / sds[1, 0])
    ):
        return None
    y = (np.log(o.data) if family(o.dist) == "LogNormal" else o.data) - levels[0]
    elements = [(p.name, i) for p in free for i in range(p.initial.size)]
    return least_squares(X / sds[0, :, None], y / sds[0], elements, terms, len(y), np.array_equal(*sds))


def wald(fit: Sandwich, terms: Terms) -> Quadratic:
    """With the jackknife covariance V, the gain of a sub-model is W(all) − W(dropped), for W(A) = θ_A′(V_AA)⁻¹θ_A."""
    if fit.obstacle is not None or fit.degenerate:
        cause = fit.obstacle or f"a single unit determines some of {fit.degenerate}. Drop those terms."
        raise ScoreError(f"The estimate has no variance by which to judge the terms: {cause}")
    own = fit.parameters
    elements = [(rv.name, i) for rv, size in zip(own.variables, own.sizes) for i in range(size)]
    for name in {name for (name, _), bounded in zip(elements, own.transformed) if bounded}.intersection(
        terms.variables
    ):
        raise not_a_term(name)
    plain = np.flatnonzero(~own.transformed)
    errors = fit.moves @ fit.root[plain].T  # a row for each unit
    whitener = solve_triangular(np.linalg.qr(errors, "r"), np.eye(len(plain))).T
    found = least_squares(
        whitener, whitener @ fit.minimum.theta[plain], [elements[i] for i in plain], terms, fit.clusters.count, True
    )
    return replace(found, method="from Wald's statistic with the jackknife covariance, in place of a deviance")
