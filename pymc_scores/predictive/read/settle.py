"""Read all the models, and settle their protocol."""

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
    entries = entries_of(models)
    for argument, option in {"response": reading.response, "potentials": reading.potentials}.items():
        if option is not None and not isinstance(option, Mapping):
            raise ScoreError(
                f"{argument}= takes a dict by model name here, such as {{{next(iter(entries))!r}: {option!r}}}."
            )
        require_known(option, argument, entries)
    candidates = for_each(entries, lambda name, entry: read_candidate(name, entry[0], reading))
    shares = [o for m in candidates.values() for o in m.written.observed if isinstance(o.support, Surface)]

    def with_borrowed_support(name: Hashable, model: Candidate) -> Candidate:
        """A hand-written density is one of shares or directions if a rival's distribution says that its data are."""
        own = [o for o in model.written.observed if not o.support.declared and o.name in model.names]
        own = [o for o in own if not isinstance(model.stated.get(o.name), Surface)]
        found = {o.name: rival.support for o in own for rival in shares if same_values(o.data, rival.data)}
        if not found:
            return model
        given = reading.support if isinstance(reading.support, Mapping) else dict.fromkeys(model.names, reading.support)
        return read_candidate(name, model.model, replace(reading, support={**given, **found}))

    return for_each(candidates, with_borrowed_support)


def settle(candidates: Candidates, reading: Reading, request: Request, compute: Compute) -> tuple[Candidates, Protocol]:
    """The candidates with the outcomes on which they agree, and the protocol."""
    candidates = agree(candidates, request.rule, reading)
    first, reference = next(iter(candidates.items()))
    lacking = [o.rule.name for o in reference.outcomes if not (o.rule.has_information or o.is_unit_free)]
    if is_auto(request.weights) and lacking:
        raise ScoreError(
            f'weights="auto" is not defined for the {lacking[0]} rule here. Use rule="auto", or weights=None.'
        )
    for name, model in candidates.items():
        if not all(
            np.array_equal(*(getattr(m.timeline, a) for m in (model, reference))) for a in ("present", "labels")
        ):
            cause = "their rows make different steps. Give both the same dims, shapes, missing rows and groups."
            raise incomparable(first, name, cause)
    least, variable = max((initial_rows(o), o.name) for model in candidates.values() for o in model.written.observed)
    if request.start is not None and request.start < least:
        raise ScoreError(
            f"The first {least} values of '{variable}' have no predictive density. Use start={least} or more."
        )
    rng = np.random.default_rng(compute.seeds(0)[0])
    return candidates, Protocol.settle(request, reference.timeline, series_among(candidates), rng)


def series_among(candidates: Candidates) -> Series | None:
    """The strongest reason that any model has to keep the order of the rows."""
    found = [
        replace(m.series, reason=f"in '{name}', {m.series.reason}") if len(candidates) > 1 else m.series
        for name, m in candidates.items()
        if m.series
    ]

    def strength(series: Series) -> tuple[bool, bool, bool]:
        # A model that takes the rows as they are held cannot take them in the order that another's lags suggest.
        return series.is_binding, series.precedence is None, series.is_filtered

    return max(found, key=strength, default=None)


def in_own_units(candidates: Candidates, protocol: Protocol) -> tuple[Candidates, list[str]]:
    """For a verdict by log cosh, which no weight frees of units: the candidates with it standardised, or a warning."""
    outcomes = next(iter(candidates.values())).outcomes
    units = {k: float(o.z.std()) or 1.0 for k, o in enumerate(outcomes) if type(o.rule) is LogCosh}
    if not units:
        return candidates, []
    if not protocol.request.standardises:
        return candidates, [
            'The logcosh score depends on the units of the response, and so may the ranking. Use weights="auto".'
        ]
    return {
        name: model.updated(
            outcomes=[replace(o, rule=LogCosh()._in_units_of(units[k])) for k, o in enumerate(model.outcomes)]
        )
        for name, model in candidates.items()
    }, []
