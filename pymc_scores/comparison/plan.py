"""The plan behind every comparison: each decision with its reason. Nothing is sampled yet."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import xarray as xr

from pymc_scores.comparison.options import Options
from pymc_scores.comparison.rule import with_rule
from pymc_scores.comparison.summary import summarise
from pymc_scores.errors import Improper, NotProper, ScoreError, for_each
from pymc_scores.evidence.choice import EvidencePlan, EvidencePlanner, NoEvidence
from pymc_scores.evidence.hierarchies import with_fair_roles
from pymc_scores.graph.automatic import FLAT, automatic_priors
from pymc_scores.predictive.options import Models, entries_of
from pymc_scores.predictive.prequential import Scoring, plan_scoring
from pymc_scores.predictive.read.candidate import Candidate, Candidates
from pymc_scores.predictive.read.settle import in_own_units, read_models, settle
from pymc_scores.predictive.start.examiner import NoStart
from pymc_scores.predictive.start.training import require_spare_rows
from pymc_scores.protocol.protocol import FIRST_ORDERS, Protocol, Request
from pymc_scores.results.cautions import many_models
from pymc_scores.results.plan import PlanSummary
from pymc_scores.results.text import listed
from pymc_scores.results.verdict import has_few_steps
from pymc_scores.rules import Log
from pymc_scores.workers.pool import Workers
from pymc_scores.workers.progress import stage


@dataclass(frozen=True, eq=False)
class Plan:
    options: Options
    candidates: Candidates
    protocol: Protocol  # with all the orders that the scores may take
    scoring: Scoring | None  # None if no scores are wanted, or if a start would take all the rows
    evidence: EvidencePlan | None  # None if no Bayes factors are wanted, or if there are none
    are_normalised: bool  # whether every density is known to have its constant
    cautions: list[str]  # warnings that bear on all the scores
    notes: list[str]

    @property
    def summary(self) -> PlanSummary:
        return summarise(self.candidates, self.protocol, self.scoring, self.evidence, self.options.evidence)


def make_plan(models: Models, options: Options, workers: Workers) -> Plan:
    """Read the models, and settle the rule, weights, orders, start and kind of Bayes factor on which they will meet."""
    if options.request.purpose == "formula" or options.believes_priors:
        plan = _plan_with_priors(models, options, None, workers)
    else:
        plan = _plan_without_automatic_priors(models, options, workers)
    _announce_doubts(plan)
    return plan


def _plan_without_automatic_priors(models: Models, options: Options, workers: Workers) -> Plan:
    """Flat priors replace Bambi's automatic ones. Only a compiled model shows whether that leaves it proper."""
    kept: frozenset[str] = frozenset()
    while True:
        try:
            plan = _plan_with_priors(models, options, kept, workers)
        except Improper as error:
            replaced = set(_made_flat(models)) - kept
            if not replaced:
                raise
            kept |= (error.variables & replaced) or replaced
            continue
        return replace(plan, notes=[*_on_automatic_priors(models, kept), *plan.notes])


def _made_flat(models: Models) -> list[str]:
    automatic = (automatic_priors(model) for model, _ in entries_of(models).values())
    return list(dict.fromkeys(name for widths in automatic for name, width in widths.items() if width == FLAT))


def _on_automatic_priors(models: Models, kept: frozenset[str]) -> list[str]:
    if not kept:
        return []
    names = listed([name for name in _made_flat(models) if name in kept])
    return [f"Bambi's automatic prior is kept for {names}, since flat priors leave a posterior improper."]


def _plan_with_priors(models: Models, options: Options, kept: frozenset[str] | None, workers: Workers) -> Plan:
    options = replace(options, reading=replace(options.reading, kept_priors=kept))
    with stage(workers.progressbar, "Reading"):
        candidates = read_models(models, options.reading)
        if not options.believes_priors:
            candidates = with_fair_roles(candidates)
    fits = {name: idata for name, (_, idata) in entries_of(models).items()}
    with stage(workers.progressbar, "Compiling"):
        try:
            return _plan_for(candidates, fits, with_rule(options.request, candidates), options, workers)
        except NotProper as error:
            # Some faults, such as a kink, show only once a model is compiled and its posterior is found.
            if options.request.rule != "auto":
                raise
            reason = f", since no local rule is proper here ({error.cause})"
            return _plan_for(candidates, fits, replace(options.request, rule="log", why_rule=reason), options, workers)


def _plan_for(
    candidates: Candidates,
    fits: Mapping[Hashable, xr.DataTree | None],
    request: Request,
    options: Options,
    workers: Workers,
) -> Plan:
    candidates, protocol = settle(candidates, options.reading, request, options.compute)
    candidates, cautions = in_own_units(candidates, protocol)
    workers.pass_down(candidates.values())
    scoring = _plan_scores(candidates, protocol, options, workers) if options.wants_scores else None
    plan = Plan(
        options=options,
        candidates=candidates,
        protocol=protocol,
        scoring=scoring,
        evidence=None,
        are_normalised=False,
        cautions=cautions + protocol.cautions,
        notes=[],
    )
    if options.evidence is None:
        return plan

    if scoring and (reason := _why_not_normalised(scoring)):
        return replace(plan, notes=[f"There are no Bayes factors. {reason}"])
    planner = EvidencePlanner(
        candidates, options.reading, protocol, options.evidence, options.compute, workers, scoring, fits
    )
    try:
        return replace(plan, evidence=planner.plan(), are_normalised=True)
    except NoEvidence as error:
        if scoring is None:
            raise
        return replace(plan, are_normalised=True, notes=[f"There are no Bayes factors. {error}"])


def _plan_scores(candidates: Candidates, protocol: Protocol, options: Options, workers: Workers) -> Scoring | None:
    if options.evidence is None:
        return plan_scoring(candidates, protocol, options.compute, workers)
    # Beside Bayes factors, the scores begin with a few orders, and are left out if a start would take all the rows.
    first = protocol.part(0, FIRST_ORDERS) if protocol.may_stop_early else protocol
    is_start_given = protocol.request.start is not None
    try:
        if not is_start_given:
            require_spare_rows(candidates)
        return plan_scoring(candidates, first, options.compute, workers)
    except NoStart:
        if is_start_given:
            raise
        return None


def _why_not_normalised(scoring: Scoring) -> str:
    """Why some density may lack its constant, or nothing. A local rule does without it, and a Bayes factor does not."""

    def check(name: Hashable, candidate: Candidate) -> None:
        candidate.check(dict.fromkeys(candidate.names, Log()), scoring.inspections[name].typical)

    if not any(inspection.estimators for inspection in scoring.inspections.values()):
        return ""  # the log rule has made the same check
    try:
        for_each({name: model.candidate for name, model in scoring.models.items()}, check)
    except ScoreError as error:
        return str(error)
    return ""


def _announce_doubts(plan: Plan) -> None:
    """Raise the warnings that are known already, so that the user need not wait for the sampler to hear them."""
    announce = plan.options.announce
    scoring = plan.scoring
    evidence = plan.evidence
    if evidence:
        announce([*many_models(len(plan.candidates)), *evidence.cautions])
        for name, warnings in evidence.warnings.items():
            announce(warnings, name)
    if scoring is None or (evidence and has_few_steps(scoring.start.length, scoring.start.n_scored)):
        return
    announce(plan.cautions)
    if plan.options.evidence:
        announce(scoring.start.cautions(len(plan.candidates)))
    for name, warnings in scoring.warnings.items():
        announce(warnings, name)
