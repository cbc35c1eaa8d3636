"""A plan in words and numbers, for `selection.plan`."""

from dataclasses import replace

from pymc_scores.evidence.choice import EvidencePlan
from pymc_scores.evidence.fractional import FractionalPlan
from pymc_scores.evidence.ordinary import OrdinaryPlan
from pymc_scores.predictive.prequential import Scoring
from pymc_scores.predictive.read.candidate import Candidate, Candidates
from pymc_scores.predictive.read.outcomes import Outcome
from pymc_scores.protocol.evidence import EvidenceRequest
from pymc_scores.protocol.protocol import Protocol
from pymc_scores.results.plan import ROLES, PlanSummary


def summarise(
    candidates: Candidates,
    protocol: Protocol,
    scoring: Scoring | None,
    evidence: EvidencePlan | None,
    request: EvidenceRequest | None,
) -> PlanSummary:
    outcomes = next(iter(candidates.values())).outcomes
    # The texts are clauses, which `PlanSummary` puts into its sentences when it is printed.
    summary = PlanSummary(
        models=list(candidates),
        sizes=[candidate.size for candidate in candidates.values()],
        variables=[_variables_by_role(candidate) for candidate in candidates.values()],
        rule=" + ".join(dict.fromkeys(o.rule.name for o in outcomes)),
        weights=protocol.kind_of_weights,
        response=" of " + " and ".join(map(_response, outcomes)),
        why_rule=protocol.request.why_rule,
        why_order=protocol.why_order,
        why_evidence=evidence.reason if evidence else ": see the notes",
        evidence=evidence.kind if evidence else None,
    )
    if summary.weights == "auto" and not any(o.rule.has_information for o in outcomes):
        summary = replace(summary, weights="none")
    if scoring:
        start = scoring.start
        summary = replace(summary, start=start.length, steps=start.n_scored, orders=len(start.orders))
    if evidence is None or request is None:
        return summary
    method = evidence.method
    if isinstance(method, FractionalPlan):
        return replace(
            summary,
            # Aliased columns count once in the d of the fraction d/n, so these sizes can be smaller than the models'
            # own.
            sizes=[model.size for model in method.models.values()],
            observations=[request.n_obs or model.observations for model in method.models.values()],
            is_n_given=request.n_obs is not None,
        )
    if isinstance(method, OrdinaryPlan):
        return summary
    return replace(summary, training_steps=method.start.length, training_samples=len(method.start.orders))


def _variables_by_role(candidate: Candidate) -> dict[str, list[str]]:
    free = candidate.factors.parameters
    names = [[p.name for p in free if p.role == role] for role in ("parameter", "hyperparameter", "latent")]
    return dict(zip(ROLES, [*names, candidate.written.potential_names]))


def _response(outcome: Outcome) -> str:
    """The variable's name, and the scale on which it is scored."""
    name = f"'{outcome.observed.name}'"
    # No other scale would change a difference of these scores.
    if not outcome.rule.is_local or outcome.support.discrete:
        return name
    if outcome.transform is None:
        scale = "its own scale"
    elif transform := getattr(outcome.transform, "name", ""):
        scale = f"the {transform} scale"
    else:
        scale = "a transformed scale"
    is_standardised = getattr(outcome.rule, "_unit", 1.0) != 1
    return f"{name} on {scale} in units of its standard deviation" if is_standardised else f"{name} on {scale}"
