"""What the chains say about their own health."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from pymc_scores.predictive.chain import Chain, Course, Job
from pymc_scores.predictive.modes import mode_warnings
from pymc_scores.predictive.tails import HEAVY

STUCK = 0.8  # the correlation of particles with their ancestors after the most moves allowed


def by_step(chains: list[list[Chain]], steps: list[np.ndarray], start: int, shuffled: bool) -> xr.Dataset:
    """The mean over each order's chains, for each step scored. `steps` gives the user's step for each tick."""
    scored, variables = np.arange(start, steps[0][-1] + 1), {}
    for name, reduce in {"ess": np.fmin, "moves": np.add, "pareto_k": np.fmax}.items():
        means = np.ma.masked_invalid(_stacked(chains, name)).mean(axis=1).filled(np.nan)
        values = np.array([reduce.reduceat(own, np.searchsorted(s, scored)) for own, s in zip(means, steps)])
        variables[name] = (("order", "step"), values) if shuffled else ("step", values[0])
    return xr.Dataset(variables, {"step": scored})


def sampler_warnings(job: Job, courses: list[Course], chains: list[list[Chain]], steps: list[np.ndarray]) -> list[str]:
    """One chain's diagnostics are noisy, so several must agree: those of one order, or all if each has few."""
    labels, messages = job.posterior.likelihood.labels, []
    for course, own in zip(courses, chains):
        messages += mode_warnings(course.multimodality, [chain.held for chain in own], labels)
    if (collapsed := np.argwhere(_stacked(chains, "collapsed") == 1)).size:
        messages.append(
            f"The particles collapsed at {job.describe(courses[collapsed[0, 0]], collapsed[0, 2])}. Check that row, "
            "put it into the start with order=, or use more particles."
        )
    for k, group in enumerate(chains if len(chains[0]) >= 4 else [[chain for own in chains for chain in own]]):
        messages += _mixing_warnings(group, labels, steps[k])
    return list({text[:40]: text for text in messages}.values())  # one of each kind


def _mixing_warnings(chains: list[Chain], labels: list[str], steps: np.ndarray) -> Iterator[str]:
    unsettled = [chain.unsettled for chain in chains if chain.unsettled is not None]
    if 4 * len(unsettled) > len(chains):
        label = labels[np.bincount(unsettled).argmax()]
        yield (
            f"The particles had not converged at the start, most of all in '{label}'. Use a later start or a "
            "firmer prior, or reparametrise the model."
        )
    memory, stickiest, tails = (_stacked([chains], name)[0] for name in ("memory", "stickiest", "pareto_k"))
    if (memory > STUCK).sum() > 0.2 * np.isfinite(memory).sum():
        label = labels[np.bincount(stickiest[memory > STUCK].astype(int)).argmax()]
        yield (
            f"The particles hardly move in '{label}', as happens with separate modes or a funnel, so the score may be "
            "off by more than its mcse. Reparametrise the model, order a mixture's components, or use more particles."
        )
    if (heavy := steps[(tails > HEAVY).mean(axis=0) > 0.8]).size:
        yield (
            f"The features are heavy-tailed over the particles (Pareto k above {HEAVY}) in {len(set(heavy))} steps, "
            f"the last being step {heavy[-1]}, so the score and its mcse are unreliable. Use a start after that step, "
            "or a firmer prior."
        )


def _stacked(chains: list[list[Chain]], name: str) -> np.ndarray:
    """(orders, chains, ticks)"""
    return np.array([[chain.by_step[name] for chain in own] for own in chains])
