"""What the chains say about their own health."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from pymc_scores.predictive.chains.modes import mode_warnings
from pymc_scores.predictive.chains.posterior import Order, posterior_of
from pymc_scores.predictive.chains.sampler import Sampler
from pymc_scores.predictive.observers.base import Chain, Observer, Watcher
from pymc_scores.predictive.observers.tails import HEAVY
from pymc_scores.smc.ibis import After, Before
from pymc_scores.smc.particles import efficiency
from pymc_scores.smc.rejuvenation import State

STUCK = 0.8  # the correlation of particles with their ancestors after the most moves allowed
COLLAPSED = 10  # the effective number of particles below which they have collapsed
ENOUGH_CHAINS = 4  # for one order to be judged alone
MOST_CHAINS = 0.8  # the share of the chains that must see a heavy tail


class Health(Observer):
    """Keeps the sampler's diagnostics by step, and in ``held`` the weight in each mode wherever there are several."""

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        names = ("ess", "moves", "memory", "stickiest", "collapsed")
        found = order.multimodality
        chain |= {name: np.full(order.schedule.n_steps, np.nan) for name in names} | {"held": {}}
        searched = posterior_of(first).with_centring(centred=False)  # the coordinates of the modes

        def see(block: Before | After) -> None:
            theta = block.state.particles.theta
            mixing = block.state.mixing
            for k, modes in enumerate(found.modes if found.mixture is None else []):
                step = modes.steps - isinstance(block, After)
                if step in block.steps:
                    points = searched.converted(theta, posterior_of(block.state))
                    chain["held"][k] = modes.held(points, block.weights[:, step - block.start])
            if isinstance(block, After):
                ess = len(theta) * efficiency(block.weights)
                moves = block.stages * max(mixing.moves, 1)
                for name, value in zip(
                    names, (ess, moves, mixing.memory, mixing.stickiest, block.collapsed | (ess < COLLAPSED))
                ):
                    chain[name][block.steps] = value

        return see


def by_step(chains: list[list[Chain]], steps: list[np.ndarray], start: int, shuffled: bool) -> xr.Dataset:
    """The mean over each order's chains, for each step scored. `steps` gives the user's step for each tick."""
    scored = np.arange(start, steps[0][-1] + 1)
    variables = {}
    for name, reduce in {"ess": np.fmin, "moves": np.add, "pareto_k": np.fmax}.items():
        means = np.ma.masked_invalid(_stacked(chains, name)).mean(axis=1).filled(np.nan)
        values = np.array([reduce.reduceat(own, np.searchsorted(s, scored)) for own, s in zip(means, steps)])
        variables[name] = (("order", "step"), values) if shuffled else ("step", values[0])
    return xr.Dataset(variables, {"step": scored})


def sampler_warnings(
    sampler: Sampler, orders: list[Order], chains: list[list[Chain]], steps: list[np.ndarray]
) -> list[str]:
    """One chain's diagnostics are noisy, so several must agree: those of one order, or all if each has few."""
    labels = sampler.posterior.likelihood.labels
    messages = []
    for order, own in zip(orders, chains):
        messages += mode_warnings(order.multimodality, [chain["held"] for chain in own], labels)
    collapsed = np.argwhere(_stacked(chains, "collapsed") == 1)
    if collapsed.size:
        messages.append(
            f"The particles collapsed at {sampler.describe(orders[collapsed[0, 0]], collapsed[0, 2])}. Check that row, "
            "put it into the start with order=, or use more particles."
        )
    for k, group in enumerate(
        chains if len(chains[0]) >= ENOUGH_CHAINS else [[chain for own in chains for chain in own]]
    ):
        messages += _mixing_warnings(group, labels, steps[k])
    return list({text[:40]: text for text in messages}.values())  # one of each kind


def _mixing_warnings(chains: list[Chain], labels: list[str], steps: np.ndarray) -> Iterator[str]:
    unsettled = [chain["unsettled"] for chain in chains if chain["unsettled"] is not None]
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
    heavy = steps[(tails > HEAVY).mean(axis=0) > MOST_CHAINS]
    if heavy.size:
        yield (
            f"The features are heavy-tailed over the particles (Pareto k above {HEAVY}) in {len(set(heavy))} steps, "
            f"the last being step {heavy[-1]}, so the score and its mcse are unreliable. Use a start after that step, "
            "or a firmer prior."
        )


def _stacked(chains: list[list[Chain]], name: str) -> np.ndarray:
    """(orders, chains, ticks)"""
    return np.array([[chain[name] for chain in own] for own in chains])
