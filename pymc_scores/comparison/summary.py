"""Describe how a comparison is made, for the user to read as ``selection.plan``.

Before anything is sampled, a comparison settles its scoring rule, its weights, the orders in which the rows are
predicted, how many first steps (the start) are left unscored, and the kind of Bayes factor. Those decisions are spread
over several objects that hold compiled models. This file copies them into a `PlanSummary`, which holds only numbers and
text, and so can be printed and stored.
"""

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
    """The summary of a comparison's decisions.

    `candidates` are the models as they were read, and `protocol` holds the weights and orders that they share.
    `scoring` is the plan of the scores, `evidence` that of the Bayes factors, and `request` what the user asked of
    those factors. Each of these three is None if there is no such part.
    """
    # An outcome holds the rule and the scale of one scored variable. All the models agree on them.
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
        summary = replace(summary, weights="none")  # Automatic weights have no effect under such rules as the log rule.
    if scoring:
        start = scoring.start
        summary = replace(summary, start=start.length, steps=start.n_scored, orders=len(start.orders))
    if evidence is None or request is None:
        return summary
    method = evidence.method
    if isinstance(method, FractionalPlan):
        return replace(
            summary,
            # The default fraction is d/n, for d identified parameters and n observations. Aliased columns count once
            # in d, which can therefore be less than the candidate's size.
            sizes=[model.size for model in method.models.values()],
            observations=[request.n_obs or model.observations for model in method.models.values()],
            is_n_given=request.n_obs is not None,
        )
    if isinstance(method, OrdinaryPlan):
        return summary
    # What is left is a partial or intrinsic Bayes factor, whose training samples are the starts of its orders.
    return replace(summary, training_steps=method.start.length, training_samples=len(method.start.orders))


def _variables_by_role(candidate: Candidate) -> dict[str, list[str]]:
    """The names of a model's parameters, hyperparameters, latent variables and prior Potentials, under `ROLES`."""
    free = candidate.factors.parameters
    names = [[p.name for p in free if p.role == role] for role in ("parameter", "hyperparameter", "latent")]
    return dict(zip(ROLES, [*names, candidate.written.potential_names]))


def _response(outcome: Outcome) -> str:
    """A phrase with the variable's name and the scale on which it is scored, such as "'y' on the log scale"."""
    name = f"'{outcome.observed.name}'"
    # A scale is chosen only for continuous data under a local rule, such as Hyvärinen's.
    if not outcome.rule.is_local or outcome.support.discrete:
        return name
    transform_name = getattr(outcome.transform, "name", "")
    if outcome.transform is None:
        scale = "its own scale"
    elif transform_name:
        scale = f"the {transform_name} scale"
    else:
        scale = "a transformed scale"
    is_standardised = getattr(outcome.rule, "_unit", 1.0) != 1  # Only the log cosh rule has a unit.
    return f"{name} on {scale} in units of its standard deviation" if is_standardised else f"{name} on {scale}"
