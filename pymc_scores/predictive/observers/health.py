"""Record the particle sampler's diagnostics, and turn them into a table and warnings.

A chain is one run of the sampler through the data, in one order of the rows, and each order has one or more chains.
The sampler's own steps are called ticks. A tick is one of the user's steps (a row or a group), or one row of such a
step if the rule predicts its rows singly. The first steps, called the start, are not scored, and their records are NaN.

A `Chain` is the dict of one run's records. Two of those that are read here are written elsewhere: ``unsettled`` by the
sampler, and ``pareto_k``, the tail index of the quantities that the score averages, by another observer.
"""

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

STUCK = 0.8  # particles that are more correlated than this with their ancestors have hardly moved
COLLAPSED = 10  # with fewer effective particles than this, they have collapsed
ENOUGH_CHAINS = 4  # an order with this many chains is judged alone; with fewer, all the orders are pooled
UNSETTLED_SHARE = 0.25  # there is a warning if more than this share of the chains had not converged at the start
STUCK_SHARE = 0.2  # there is a warning if the particles are stuck at more than this share of the ticks
HEAVY_SHARE = 0.8  # there is a warning if more than this share of the chains see a heavy tail at the same tick
OPENING = 40  # warnings that share this many first characters are of one kind


class Health(Observer):
    """Records these diagnostics for each tick of a chain:

    - ``ess``: the effective number of particles.
    - ``moves``: how many times the particles were moved or drawn afresh.
    - ``memory``: their largest correlation with their ancestors after the latest moves.
    - ``stickiest``: the index of the coordinate that has that correlation.
    - ``collapsed``: 1 if only a few particles held all the weight.

    If the posterior has several modes, ``held`` gives the weight of the particles in each, at the points of the run
    where the modes were searched for.
    """

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        """Make room in `chain` for the records, and return the function that fills them in as the sampler runs.

        `first` is the sampler's state at the start. The function is called with each block: one set of particles, with
        a column of weights for the posterior just `Before`, or just `After`, each of the ticks in `block.steps`.
        """
        for name in ("ess", "moves", "memory", "stickiest", "collapsed"):
            chain[name] = np.full(order.schedule.n_steps, np.nan)
        chain["held"] = {}
        # Particles that are drawn from a mixture over the modes cover them all, and need no such record.
        # Otherwise each of the `searches` holds the modes of the posterior given its own number of ticks, `steps`.
        searches = order.multimodality.modes if order.multimodality.mixture is None else []
        non_centred = posterior_of(first).with_centring(centred=False)  # The modes are in these coordinates.

        def see(block: Before | After) -> None:
            theta = block.state.particles.theta
            for k, modes in enumerate(searches):
                # The posterior given n ticks is the one after tick n − 1, and also the one before tick n.
                tick = modes.steps - 1 if isinstance(block, After) else modes.steps
                if tick in block.steps:
                    points = non_centred.converted(theta, posterior_of(block.state))
                    chain["held"][k] = modes.held(points, block.weights[:, tick - block.start])
            if isinstance(block, After):
                mixing = block.state.mixing
                ess = len(theta) * efficiency(block.weights)
                chain["ess"][block.steps] = ess
                # `stages` counts the times that the particles were renewed within the tick. A renewal that needed no
                # HMC moves counts as one move.
                chain["moves"][block.steps] = block.stages * max(mixing.moves, 1)
                chain["memory"][block.steps] = mixing.memory
                chain["stickiest"][block.steps] = mixing.stickiest
                chain["collapsed"][block.steps] = block.collapsed | (ess < COLLAPSED)

        return see


def by_step(chains: list[list[Chain]], steps: list[np.ndarray], start: int, shuffled: bool) -> xr.Dataset:
    """The diagnostics of each scored step, averaged over each order's chains.

    `chains` is nested by order, and `steps` gives for each order the user's step of each tick. A step of several ticks
    gets their least ``ess``, total ``moves`` and largest ``pareto_k``. Only `shuffled` runs get a dimension of orders.
    """
    scored = np.arange(start, steps[0][-1] + 1)
    first_ticks = [np.searchsorted(step_of_tick, scored) for step_of_tick in steps]
    variables = {}
    for name, combine in {"ess": np.fmin, "moves": np.add, "pareto_k": np.fmax}.items():
        means = np.ma.masked_invalid(_stacked(chains, name)).mean(axis=1).filled(np.nan)
        values = np.array([combine.reduceat(by_tick, firsts) for by_tick, firsts in zip(means, first_ticks)])
        variables[name] = (("order", "step"), values) if shuffled else ("step", values[0])
    return xr.Dataset(variables, {"step": scored})


def sampler_warnings(
    sampler: Sampler, orders: list[Order], chains: list[list[Chain]], steps: list[np.ndarray]
) -> list[str]:
    """The warnings about one model's chains, at most one of each kind. `chains` and `steps` are as in `by_step`."""
    labels = sampler.posterior.likelihood.labels
    messages = []
    for order, own in zip(orders, chains):
        messages += mode_warnings(order.multimodality, [chain["held"] for chain in own], labels)
    collapsed = np.argwhere(_stacked(chains, "collapsed") == 1)
    if collapsed.size:
        order_number, _, tick = collapsed[0]
        messages.append(
            f"The particles collapsed at {sampler.describe(orders[order_number], tick)}. Check that row, "
            "put it into the start with order=, or use more particles."
        )
    # One chain's diagnostics are noisy, so several chains are judged together.
    groups = chains
    if len(chains[0]) < ENOUGH_CHAINS:
        groups = [[chain for own in chains for chain in own]]
    for k, group in enumerate(groups):
        messages += _mixing_warnings(group, labels, steps[k])
    by_kind = {text[:OPENING]: text for text in messages}
    return list(by_kind.values())


def _mixing_warnings(chains: list[Chain], labels: list[str], steps: np.ndarray) -> Iterator[str]:
    """Warnings if many of these chains began unconverged, hardly moved, or saw heavy tails.

    `labels` names the coordinates of the parameter vector, and `steps` gives the user's step of each tick.
    """
    # A chain that had not converged at the start records the index of its worst coordinate.
    unsettled = [chain["unsettled"] for chain in chains if chain["unsettled"] is not None]
    if len(unsettled) > UNSETTLED_SHARE * len(chains):
        label = labels[np.bincount(unsettled).argmax()]
        yield (
            f"The particles had not converged at the start, most of all in '{label}'. Use a later start or a "
            "firmer prior, or reparametrise the model."
        )
    memory, stickiest, pareto_k = (_stacked([chains], name)[0] for name in ("memory", "stickiest", "pareto_k"))
    is_stuck = memory > STUCK
    if is_stuck.sum() > STUCK_SHARE * np.isfinite(memory).sum():
        label = labels[np.bincount(stickiest[is_stuck].astype(int)).argmax()]
        yield (
            f"The particles hardly move in '{label}', as happens with separate modes or a funnel, so the score may be "
            "off by more than its mcse. Reparametrise the model, order a mixture's components, or use more particles."
        )
    heavy = steps[(pareto_k > HEAVY).mean(axis=0) > HEAVY_SHARE]
    if heavy.size:
        yield (
            f"The quantities that the score averages are heavy-tailed over the particles (Pareto k above {HEAVY}) in "
            f"{len(set(heavy))} steps, the last being step {heavy[-1]}, so the score and its mcse are unreliable. "
            "Use a start after that step, or a firmer prior."
        )


def _stacked(chains: list[list[Chain]], name: str) -> np.ndarray:
    """One diagnostic of all the chains, with shape (orders, chains, ticks)."""
    return np.array([[chain[name] for chain in own] for own in chains])
