"""Read all the models of a comparison, and fix the terms on which they will be scored.

Scores can be compared only if all the models predict the same data in the same way. `read_models` turns each of the
user's models into a `Candidate`, which is a private copy with what has been learned about it. `settle` then gives every
scored variable an outcome (one rule, sample space and scale for all the models) and makes the `Protocol`: which rows
form a step, in which orders the steps are predicted, and with which weights.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from pymc_scores.errors import ScoreError, for_each
from pymc_scores.graph.series import initial_rows
from pymc_scores.predictive.options import Compute, Models, Reading, entries_of
from pymc_scores.predictive.read.agreement import agree
from pymc_scores.predictive.read.candidate import Candidate, Candidates, read_candidate
from pymc_scores.protocol.protocol import Protocol, Request, Series
from pymc_scores.protocol.weights import is_auto
from pymc_scores.results.pairing import incomparable
from pymc_scores.rules import LogCosh
from pymc_scores.spaces.surface import Surface
from pymc_scores.validation import require_known, same_values


def read_models(models: Models, reading: Reading) -> Candidates:
    """A candidate for each of the user's models, by name."""
    entries = entries_of(models)
    for argument, option in {"response": reading.response, "potentials": reading.potentials}.items():
        if option is not None and not isinstance(option, Mapping):
            raise ScoreError(
                f"{argument}= takes a dict by model name here, such as {{{next(iter(entries))!r}: {option!r}}}."
            )
        require_known(option, argument, entries)
    candidates = for_each(entries, lambda name, entry: read_candidate(name, entry[0], reading))
    # `written` is a model's log density as the user wrote it, before it is made ready for scoring.
    all_observed = [o for model in candidates.values() for o in model.written.observed]
    on_surfaces = [o for o in all_observed if isinstance(o.support, Surface)]

    def with_borrowed_support(name: Hashable, model: Candidate) -> Candidate:
        """The model, read again if a rival's distribution shows that its data lie on a simplex or a sphere.

        A hand-written density declares no sample space, but a rival's Dirichlet for the same data does.
        """
        borrowed = {}
        for o in model.written.observed:
            # `names` lists the scored variables, and `stated` has the sample spaces that the user gave in support=.
            if o.support.declared or o.name not in model.names or isinstance(model.stated.get(o.name), Surface):
                continue
            for rival in on_surfaces:
                if same_values(o.data, rival.data):
                    borrowed[o.name] = rival.support
        if not borrowed:
            return model
        given = reading.support if isinstance(reading.support, Mapping) else dict.fromkeys(model.names, reading.support)
        return read_candidate(name, model.model, replace(reading, support={**given, **borrowed}))

    return for_each(candidates, with_borrowed_support)


def settle(candidates: Candidates, reading: Reading, request: Request, compute: Compute) -> tuple[Candidates, Protocol]:
    """The candidates with their outcomes filled in, and their protocol. It refuses models that cannot be compared."""
    candidates = agree(candidates, request.rule, reading)
    first, reference = next(iter(candidates.items()))
    # The automatic weights divide by the Fisher information, which is needless only if the score has no units.
    lacking = [o.rule.name for o in reference.outcomes if not (o.rule.has_information or o.is_unit_free)]
    if is_auto(request.weights) and lacking:
        raise ScoreError(
            f'weights="auto" is not defined for the {lacking[0]} rule here. Use rule="auto", or weights=None.'
        )
    for name, model in candidates.items():
        has_same_rows = np.array_equal(model.timeline.present, reference.timeline.present)
        has_same_groups = np.array_equal(model.timeline.labels, reference.timeline.labels)
        if not (has_same_rows and has_same_groups):
            cause = "their rows make different steps. Give both the same dims, shapes, missing rows and groups."
            raise incomparable(first, name, cause)
    # The start is the number of first steps that are conditioned on and not scored. It must cover the initial rows of
    # any series, which have no proper density of their own.
    least, variable = max((initial_rows(o), o.name) for model in candidates.values() for o in model.written.observed)
    if request.start is not None and request.start < least:
        raise ScoreError(
            f"The first {least} values of '{variable}' have no predictive density. Use start={least} or more."
        )
    (seed_of_orders,) = compute.seeds(models=0)  # Any further seeds would be for the models' samplers.
    rng = np.random.default_rng(seed_of_orders)
    return candidates, Protocol.settle(request, reference.timeline, series_among(candidates), rng)


def series_among(candidates: Candidates) -> Series | None:
    """The strongest reason that any model has to keep the order of the rows, or None if they may be shuffled."""
    found = []
    for name, model in candidates.items():
        if model.series is None:
            continue
        prefix = f"in '{name}', " if len(candidates) > 1 else ""
        found.append(replace(model.series, reason=prefix + model.series.reason))

    def strength(series: Series) -> tuple[bool, bool, bool]:
        # A model that allows only one order comes first. Next comes one in which time runs down the rows, since it
        # could not take them in the order that another model's lagged predictors suggest (their `precedence`). A tie
        # goes to a model with a latent series, whose filter needs the rows in their own order.
        return series.is_binding, series.precedence is None, series.is_filtered

    return max(found, key=strength, default=None)


def in_own_units(candidates: Candidates, protocol: Protocol) -> tuple[Candidates, list[str]]:
    """The candidates with any log cosh rule set to the response's standard deviation as its unit, and any warning.

    No weights can free that rule of the response's units, so the response is standardised instead. If the request does
    not ask for that, the candidates stay as they are, and there is a warning.
    """
    outcomes = next(iter(candidates.values())).outcomes
    # `z` holds a variable's data on the scale scored. Constant data get the unit 1.
    units = {k: float(o.z.std()) or 1.0 for k, o in enumerate(outcomes) if type(o.rule) is LogCosh}
    if not units:
        return candidates, []
    if not protocol.request.standardises:
        return candidates, [
            'The logcosh score depends on the units of the response, and so may the ranking. Use weights="auto".'
        ]
    standardised = {}
    for name, model in candidates.items():
        # A request has one rule, and log cosh refuses data that it cannot score, so every outcome has a unit.
        rescaled = [replace(o, rule=LogCosh()._in_units_of(units[k])) for k, o in enumerate(model.outcomes)]
        standardised[name] = model.updated(outcomes=rescaled)
    return standardised, []
