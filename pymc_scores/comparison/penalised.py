"""Choose among models of which some lack their normalising constant.

Such a model has no Bayesian predictive distribution, but it predicts each unit from the estimate of the earlier ones.
Prediction t then costs tr(K⁻¹J)/2t more than the best one would. So over n units the prequential score is, up to a
bounded term, ΣS(yᵢ, θ̂) + ½ tr(K⁻¹J) log n. Under the log rule and a true model, that is half of BIC.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_scores.comparison.estimates import matching_units
from pymc_scores.errors import ScoreError, by_model, for_each
from pymc_scores.estimation.clusters import BlockSize
from pymc_scores.estimation.losses import Loss, has_scores, observed_data, read_losses
from pymc_scores.estimation.minimum import estimate_of
from pymc_scores.estimation.potential import replace_likelihood
from pymc_scores.estimation.sandwich import Sandwich, fit_sandwich, own_units
from pymc_scores.graph.model import Model, as_pymc_model, is_bambi, layout_of
from pymc_scores.graph.probing import concrete
from pymc_scores.protocol.timeline import Groups
from pymc_scores.results.estimate import ScoreEstimate
from pymc_scores.results.pairing import paired
from pymc_scores.results.plan import PlanSummary
from pymc_scores.results.score import Scored, ScoreResult, build_result
from pymc_scores.results.selection import Details, Selection
from pymc_scores.results.terms import Terms
from pymc_scores.results.verdict import Scores, decide
from pymc_scores.rules import Conditional
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike, on_scale
from pymc_scores.validation import ByName, same_values

NO_FACTORS = "There are no Bayes factors and no check of fit, since these need each density's constant."


def has_score_potential(model: Model) -> bool:
    """Bambi writes no ScorePotential, and building its graph to look would take long."""
    return not is_bambi(model) and has_scores(as_pymc_model(model))


@dataclass(frozen=True, eq=False)
class FittedModel:
    fit: Sandwich
    estimate: ScoreEstimate

    @property
    def cost_of_a_parameter(self) -> float:
        """tr(K⁻¹J)/p, the inverse of the learning rate. It is NaN if no parameter has a minimum."""
        directions = self.fit.whitened.shape[1]
        return self.estimate.penalty / directions if directions else np.nan


def select_by_penalised_score(
    models: Mapping[Hashable, Model], groups: ByName[Groups], block_size: ByName[BlockSize] | None
) -> Selection:
    fits = _fit_alike(models, groups, block_size)
    units = matching_units({name: fitted.estimate for name, fitted in fits.items()})
    costs = {name: fitted.cost_of_a_parameter for name, fitted in fits.items()}
    if np.isnan(list(costs.values())).all():
        raise ScoreError(
            "No model has a parameter with a minimum, so nothing shows how large a gap in score must be. Add a model "
            "that has one, or sum pms.score for each."
        )
    # A model with no minimum in any parameter takes the cost of a parameter from the others.
    usual_cost = float(np.nanmedian(list(costs.values())))
    costs = {name: usual_cost if np.isnan(cost) else cost for name, cost in costs.items()}
    results = {name: _penalised_score(fitted, units[name], costs[name]) for name, fitted in fits.items()}
    leader = min(results, key=lambda name: results[name].score)
    estimates = {name: fitted.estimate for name, fitted in fits.items() if fitted.fit.parameters.variables}
    scores = Scores(
        terms=paired(results),
        # Twice the score times the leader's learning rate behaves as a deviance does.
        deviance_scale=2 / costs[leader],
        warnings={name: fitted.estimate.warnings for name, fitted in fits.items()},
        notes=[NO_FACTORS, *by_model({name: fitted.estimate.notes for name, fitted in fits.items()})],
        details=partial(Details, results=results, estimates=estimates),
    )
    return decide(_summary(fits), scores, evidence=None)


def _fit_alike(
    models: Mapping[Hashable, Model], groups: ByName[Groups], block_size: ByName[BlockSize] | None
) -> dict[Hashable, FittedModel]:
    """Fit every model under the rule, on the sample space and with the units of those that have a ScorePotential."""
    scored = {name: as_pymc_model(model) for name, model in models.items() if has_score_potential(model)}
    losses = for_each(scored, lambda _, model: read_losses(model))
    examples = [loss for own in losses.values() for loss in own]
    has_own_units = [name for name, own in losses.items() if any(given is not None for given in own_units(own))]
    first = (has_own_units or list(scored))[0]

    def fit(name: Hashable, model: Model, groups: ByName[Groups], block_size: ByName[BlockSize] | None) -> FittedModel:
        found = fit_sandwich(_with_rules_of(examples, model), groups, block_size, may_end_at_edge=True)
        if found.obstacle is not None:
            raise ScoreError(f"The cost of its parameters cannot be found: {found.obstacle}")
        return FittedModel(found, estimate_of(found))

    fits = for_each({first: models[first]}, partial(fit, groups=groups, block_size=block_size))
    reference = fits[first].fit

    def fit_like_the_first(name: Hashable, model: Model) -> FittedModel:
        # An ordinary model sees a lattice as rows, so it would make other blocks of the same block_size=.
        if reference.clusters.chosen and len(reference.losses) == 1 and name not in has_own_units:
            return fit(name, model, groups=reference.clusters.index[0], block_size=None)
        return fit(name, model, groups, block_size)

    fits |= for_each({name: model for name, model in models.items() if name not in fits}, fit_like_the_first)
    return {name: fits[name] for name in models}


def _with_rules_of(examples: list[Loss], model: Model) -> Model:
    """The model, with a score in place of each likelihood whose data another model gives to a ScorePotential."""
    graph = as_pymc_model(model)
    rules: dict[str, RuleLike] = {}
    supports: dict[str, SupportLike | None] = {}
    transforms: dict[str, ScaleLike] = {}
    for rv in graph.observed_RVs:
        example = _counterpart(rv.name, concrete(observed_data(graph, rv)), examples)
        if example is None:
            continue
        scoring = example.scoring
        is_by_coordinate = scoring.conditional or scoring.states is not None
        rules[rv.name] = Conditional(scoring.rule, scoring.states) if is_by_coordinate else scoring.rule
        supports[rv.name] = scoring.support
        # Without bounds there was no scale to choose, and this model may have bounds of its own.
        is_chosen = scoring.transform is not None or (scoring.support.bounded and not scoring.support.discrete)
        transforms[rv.name] = scoring.transform if is_chosen else "auto"
    if not rules:
        return model
    return replace_likelihood(model, var_names=list(rules), rule=rules, support=supports, transform=transforms)


def _counterpart(name: str, data: np.ndarray | None, examples: list[Loss]) -> Loss | None:
    """The ScorePotential that has these data, or else this name, or else is the only piece that there is."""
    scores = [loss for loss in examples if getattr(loss.source.tag, "score_potential", None)]
    if data is not None:
        for loss in scores:
            if data.shape == loss.data.shape and same_values(loss.scoring.support.canonical(data), loss.data):
                return loss
    if len({loss.name for loss in examples}) == 1:
        return scores[0]
    return next((loss for loss in scores if loss.name == name), None)


def _penalised_score(fitted: FittedModel, units: np.ndarray, cost_of_a_parameter: float) -> ScoreResult:
    """The criterion, shared out among the values scored. `units` lists the fit's units in the order of the first's."""
    fit = fitted.fit
    count = fit.clusters.count
    # A parameter at an edge has no variance, but the model could have used it, so it costs what the others do.
    at_edge = fit.minimum.parameters - fit.whitened.shape[1]
    penalties = ((fit.whitened**2).sum(axis=1) + at_edge * cost_of_a_parameter / count) * np.log(count) / 2

    variables = []
    values = []
    unit_of_value = []
    pieces = fitted.estimate._pieces()
    for loss, terms, (piece, stored) in zip(fit.losses, fit.minimum.objective.values(fit.minimum.theta), pieces):
        data = np.atleast_1d(loss.data)
        values_per_term = data.size // terms.size
        values.append(np.repeat(terms.ravel() / values_per_term, values_per_term))
        unit_of_value.append(stored["unit"].values)
        scored = Scored(
            layout=layout_of(fit.parameters.model, loss.name, data.shape),
            positions=np.arange(data.size),
            data=on_scale(data, loss.scoring.transform),
            rule=loss.scoring.rule.name,
            space=piece["space"],
            scale=getattr(loss.scoring.transform, "name", ""),
        )
        variables.append(scored)
    own_unit = np.concatenate(unit_of_value)
    shares = np.concatenate(values) + (penalties / np.bincount(own_unit))[own_unit]
    return build_result(
        "penalised",
        variables,
        Terms(shares[None, None], np.argsort(units)[own_unit][None], start=0),
        orders=np.arange(count)[None],
        warnings=fitted.estimate.warnings,
        notes=fitted.estimate.notes,
    )


def _summary(fits: Mapping[Hashable, FittedModel]) -> PlanSummary:
    first = next(iter(fits.values()))
    scales = [getattr(loss.scoring.transform, "name", "") for loss in first.fit.losses]
    responses = [
        f"'{loss.name}' on the {scale} scale" if scale else f"'{loss.name}'"
        for loss, scale in zip(first.fit.losses, scales)
    ]
    are_chosen = any(fitted.fit.clusters.chosen for fitted in fits.values())
    return PlanSummary(
        models=list(fits),
        sizes=[fitted.fit.minimum.parameters for fitted in fits.values()],
        variables=[{"parameters": [rv.name for rv in fitted.fit.parameters.reported]} for fitted in fits.values()],
        score="penalised",
        # An ordinary model of single values has no other coordinates, and so does not call its rule conditional.
        rule=max((fitted.estimate.rule for fitted in fits.values()), key=len),
        weights="none",
        response=" of " + " and ".join(responses),
        why_order="groups or blocks, as asked" if are_chosen else "one for each row",
        why_evidence=", since a model with a ScorePotential lacks its constant",
    )
