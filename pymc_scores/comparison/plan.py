"""Take every decision of a comparison of models before anything is sampled, so that errors and warnings come early.

A comparison may want prequential scores, Bayes factors (here called *evidence*), or both. A prequential score predicts
the data one *step* (a row, or a group of rows) at a time, in several *orders*. The first steps, the *start*, only serve
to make the posteriors proper. `make_plan` reads each model into a *candidate*, chooses the scoring rule, settles the
*protocol* (the steps, orders and weights that all the models share), compiles the models, and chooses the Bayes factor.

Two choices can prove wrong only once the models are compiled, and the plan is then made again. Flat priors in place of
Bambi's automatic ones may leave a posterior improper, in which case some automatic priors are kept. And a *local* rule
such as Hyvärinen's, which needs no normalising constant, may not be proper for some density, in which case the log rule
is used.
"""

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
    """What a comparison will compute, with the models compiled for it."""

    options: Options
    candidates: Candidates
    protocol: Protocol  # It holds all the orders, though the scores may stop after the first few.
    scoring: Scoring | None  # None if no scores are wanted, or if a start would take all the rows
    evidence: EvidencePlan | None  # None if no Bayes factors are wanted, or if there are none
    are_normalised: bool  # whether every density is known to have its normalising constant
    cautions: list[str]  # warnings that bear on all the scores
    notes: list[str]  # remarks for the report that are not warnings

    @property
    def summary(self) -> PlanSummary:
        """The decisions and their reasons, in the form that ``selection.plan`` prints."""
        return summarise(self.candidates, self.protocol, self.scoring, self.evidence, self.options.evidence)


def make_plan(models: Models, options: Options, workers: Workers) -> Plan:
    """The plan for these models: their rule, weights, orders, start and kind of Bayes factor.

    The warnings that are already known are raised here.
    """
    # The plain score of a model (the purpose "formula") takes all priors as written. So does the ordinary Bayes factor,
    # unlike the objective ones, and `believes_priors` says that it was asked for.
    if options.request.purpose == "formula" or options.believes_priors:
        plan = _plan_with_priors(models, options, workers, kept=None)
    else:
        plan = _plan_without_automatic_priors(models, options, workers)
    _announce_known_warnings(plan)
    return plan


def _plan_without_automatic_priors(models: Models, options: Options, workers: Workers) -> Plan:
    """The plan with Bambi's automatic priors replaced, except where a flat prior would leave a posterior improper.

    It first replaces them all. After each failure it keeps the automatic priors of the variables at fault, or of all
    the variables if none of those at fault had been made flat.
    """
    kept: frozenset[str] = frozenset()
    while True:
        try:
            plan = _plan_with_priors(models, options, workers, kept=kept)
        except Improper as error:
            still_flat = set(_variables_made_flat(models)) - kept
            if not still_flat:
                raise
            at_fault = error.variables & still_flat
            kept |= at_fault or still_flat
            continue
        return replace(plan, notes=[*_notes_on_kept_priors(models, kept), *plan.notes])


def _variables_made_flat(models: Models) -> list[str]:
    """The names, each once, of the variables whose automatic prior would be replaced by a flat one in some model."""
    names = []
    for model, _ in entries_of(models).values():
        names += [name for name, width in automatic_priors(model).items() if width == FLAT]
    return list(dict.fromkeys(names))


def _notes_on_kept_priors(models: Models, kept: frozenset[str]) -> list[str]:
    if not kept:
        return []
    names = listed([name for name in _variables_made_flat(models) if name in kept])
    return [f"Bambi's automatic prior is kept for {names}, since flat priors leave a posterior improper."]


def _plan_with_priors(models: Models, options: Options, workers: Workers, *, kept: frozenset[str] | None) -> Plan:
    """The plan in which the variables named in `kept` keep Bambi's automatic priors. With None, all of them do.

    If the rule was left at "auto" and the local rule proves not to be proper, the log rule takes its place.
    """
    options = replace(options, reading=replace(options.reading, kept_priors=kept))
    with stage(workers.progressbar, "Reading"):
        candidates = read_models(models, options.reading)
        if not options.believes_priors:
            # A model with a parameter for each row may have no fair objective Bayes factor. Those parameters are then
            # treated as latent variables, and integrated out under their prior.
            candidates = with_fair_roles(candidates)
    fits = {name: idata for name, (_, idata) in entries_of(models).items()}
    with stage(workers.progressbar, "Compiling"):
        try:
            request = with_rule(options.request, candidates)
            return _plan_with_rule(candidates, fits, request, options, workers)
        except NotProper as error:
            # Some faults, such as a kink in a density, show only once a model is compiled and its posterior is found.
            if options.request.rule != "auto":
                raise
            reason = f", since no local rule is proper here ({error.cause})"
            request = replace(options.request, rule="log", why_rule=reason)
            return _plan_with_rule(candidates, fits, request, options, workers)


def _plan_with_rule(
    candidates: Candidates,
    fits: Mapping[Hashable, xr.DataTree | None],
    request: Request,
    options: Options,
    workers: Workers,
) -> Plan:
    """The plan under the rule and weights of `request`. `fits` holds each model's posterior draws, or None.

    If there are scores but can be no Bayes factors, the plan has a note that says why.
    """
    candidates, protocol = settle(candidates, options.reading, request, options.compute)
    # The log cosh rule depends on the response's units, so it gets the standard deviation as its unit, or a warning.
    candidates, cautions = in_own_units(candidates, protocol)
    workers.pass_down(candidates.values())  # Forked workers inherit the models, which then need not be pickled.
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
    if options.evidence is None:  # No Bayes factors are wanted.
        return plan

    reason = _why_not_normalised(scoring) if scoring else ""
    if reason:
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
    """The models compiled for their scores, with a start.

    If Bayes factors are wanted too, the scores can be done without. The result is then None where the default start
    would take all the rows.
    """
    if options.evidence is None:
        return plan_scoring(candidates, protocol, options.compute, workers)
    # The first few orders often settle whether the scores agree with the Bayes factors, so only those are prepared.
    first_orders = protocol.part(0, FIRST_ORDERS) if protocol.may_stop_early else protocol
    is_start_given = protocol.request.start is not None
    try:
        if not is_start_given:
            require_spare_rows(candidates)
        return plan_scoring(candidates, first_orders, options.compute, workers)
    except NoStart:
        if is_start_given:
            raise
        return None


def _why_not_normalised(scoring: Scoring) -> str:
    """Why some density may lack its normalising constant, which a Bayes factor needs. It is "" if none does."""

    def check(name: Hashable, candidate: Candidate) -> None:
        """Raise if the model could not be scored by the log rule, judging at typical values of its parameters."""
        log_rules = dict.fromkeys(candidate.names, Log())
        candidate.check(log_rules, scoring.inspections[name].typical)

    # Every rule but the log rule has *estimators*, which turn posterior draws into its score. Under the log rule, the
    # models have passed this check already.
    is_log_rule = not any(inspection.estimators for inspection in scoring.inspections.values())
    if is_log_rule:
        return ""
    try:
        for_each({name: model.candidate for name, model in scoring.models.items()}, check)
    except ScoreError as error:
        return str(error)
    return ""


def _announce_known_warnings(plan: Plan) -> None:
    """Raise the warnings that are known already, so that the user need not wait for the sampler to hear them."""
    announce = plan.options.announce
    scoring = plan.scoring
    evidence = plan.evidence
    if evidence:
        announce([*many_models(len(plan.candidates)), *evidence.cautions])
        for name, warnings in evidence.warnings.items():
            announce(warnings, name)
    if scoring is None:
        return
    if evidence and has_few_steps(scoring.start.length, scoring.start.n_scored):
        # A score of so few steps has little say beside the Bayes factors, so its doubts are not raised as warnings.
        return
    announce(plan.cautions)
    # These doubts, such as too few scored steps, concern a ranking. Where only scores are wanted, there may be no
    # ranking, so the caller decides whether to raise them.
    if plan.options.evidence:
        announce(scoring.start.cautions(len(plan.candidates)))
    for name, warnings in scoring.warnings.items():
        announce(warnings, name)
