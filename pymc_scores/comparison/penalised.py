"""Choose among models of which some lack their normalising constant.

Such a model is written with a `ScorePotential`, and is fitted by minimising a score S that needs no constant. It has no
Bayesian predictive distribution, but it can predict each unit of the data from the estimate θ̂ of the earlier ones. A
unit is a row, or else a group or block of rows that the user chose. Prediction t then costs tr(K⁻¹J)/2t more than the
best one would, where K is the Hessian of a unit's score and J the variance of its gradient. So over n units the total
score of the predictions is, up to a bounded term,

    ΣS(yᵢ, θ̂) + ½ tr(K⁻¹J) log n.

The models are ranked by this penalised score. Under the log rule and a true model, it is half of BIC. A `Loss` is one
scored variable of a model, with its data and its rule.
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
    """Whether the model has a ScorePotential. A Bambi model never does, so its graph is not built to look."""
    return not is_bambi(model) and has_scores(as_pymc_model(model))


@dataclass(frozen=True, eq=False)
class FittedModel:
    """One model at its minimum score."""

    # In the fit, `clusters` assigns the terms of the score to units, and `minimum.parameters` counts the parameters.
    # `whitened` holds each unit's gradient, in coordinates in which the Hessian is the identity.
    fit: Sandwich
    estimate: ScoreEstimate  # the same fit as the user sees it; its `penalty` is tr(K⁻¹J)

    @property
    def n_interior(self) -> int:
        """The number of parameters that have a minimum. The estimates of the others lie at an edge of their range."""
        return self.fit.whitened.shape[1]

    @property
    def cost_of_a_parameter(self) -> float:
        """tr(K⁻¹J) for each parameter that has a minimum, or NaN if none has. Under the log rule it is about 1."""
        return self.estimate.penalty / self.n_interior if self.n_interior else np.nan


def select_by_penalised_score(
    models: Mapping[Hashable, Model], groups: ByName[Groups], block_size: ByName[BlockSize] | None
) -> Selection:
    """Fit all the models under one rule, and rank them by their penalised scores. Nothing is sampled."""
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
        # Twice a gap in score, over the best model's cost of a parameter, behaves as a gap in deviance does.
        deviance_scale=2 / costs[leader],
        warnings={name: fitted.estimate.warnings for name, fitted in fits.items()},
        notes=[NO_FACTORS, *by_model({name: fitted.estimate.notes for name, fitted in fits.items()})],
        details=partial(Details, results=results, estimates=estimates),
    )
    return decide(_summary(fits), scores, evidence=None)


def _fit_alike(
    models: Mapping[Hashable, Model], groups: ByName[Groups], block_size: ByName[BlockSize] | None
) -> dict[Hashable, FittedModel]:
    """Fit every model under the rule, on the sample space and with the units of those that have a ScorePotential.

    `groups` and `block_size` are the user's choice of units. A ScorePotential may have been given its own.
    """
    scored = {name: as_pymc_model(model) for name, model in models.items() if has_score_potential(model)}
    # `for_each` calls a function on each model's name and entry, and names the model in any error.
    losses = for_each(scored, lambda _, model: read_losses(model))
    examples = [loss for own in losses.values() for loss in own]
    has_own_units = [name for name, own in losses.items() if any(given is not None for given in own_units(own))]
    # The model that is fitted first sets the units. One whose ScorePotential has groups or blocks is preferred.
    first = has_own_units[0] if has_own_units else next(iter(scored))

    def fit(name: Hashable, model: Model, groups: ByName[Groups], block_size: ByName[BlockSize] | None) -> FittedModel:
        found = fit_sandwich(_with_rules_of(examples, model), groups, block_size, may_end_at_edge=True)
        if found.obstacle is not None:
            raise ScoreError(f"The cost of its parameters cannot be found: {found.obstacle}")
        return FittedModel(found, estimate_of(found))

    fits = for_each({first: models[first]}, partial(fit, groups=groups, block_size=block_size))
    reference = fits[first].fit

    def fit_like_the_first(name: Hashable, model: Model) -> FittedModel:
        # The first model's units are passed on as groups. A model without a ScorePotential sees a lattice as plain
        # rows, so the same block_size= would give it other blocks.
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
        # With either setting, each coordinate is scored given the rest. `states` lists the values that one can take.
        is_by_coordinate = scoring.conditional or scoring.states is not None
        rules[rv.name] = Conditional(scoring.rule, scoring.states) if is_by_coordinate else scoring.rule
        supports[rv.name] = scoring.support
        # The example's scale is copied only if it had one to choose. Otherwise this model, which may have bounds where
        # the example has none, chooses its own.
        had_a_choice = scoring.transform is not None or (scoring.support.bounded and not scoring.support.discrete)
        transforms[rv.name] = scoring.transform if had_a_choice else "auto"
    if not rules:
        return model
    return replace_likelihood(model, var_names=list(rules), rule=rules, support=supports, transform=transforms)


def _counterpart(name: str, data: np.ndarray | None, examples: list[Loss]) -> Loss | None:
    """The ScorePotential among the `examples` that corresponds to another model's observed variable, if any does.

    It is the one with the same data. Failing that, it is the only variable of the examples, or the one of this name.
    """
    scores = [loss for loss in examples if getattr(loss.source.tag, "score_potential", None)]
    if data is not None:
        for loss in scores:
            if data.shape == loss.data.shape and same_values(loss.scoring.support.canonical(data), loss.data):
                return loss
    if len({loss.name for loss in examples}) == 1:
        return scores[0]
    return next((loss for loss in scores if loss.name == name), None)


def _penalised_score(fitted: FittedModel, units: np.ndarray, cost_of_a_parameter: float) -> ScoreResult:
    """The penalised score as a result with a term for each scored value, so that differences have standard errors.

    `units` holds the indices that put this fit's units in the order that all the models share.
    """
    fit = fitted.fit
    count = fit.clusters.count
    # A parameter at an edge has no variance, but the model could have used it, so it costs what the others do.
    n_at_edge = fit.minimum.parameters - fitted.n_interior
    # The squared lengths of the units' whitened gradients add up to tr(K⁻¹J).
    trace_by_unit = (fit.whitened**2).sum(axis=1) + n_at_edge * cost_of_a_parameter / count
    penalty_by_unit = trace_by_unit * np.log(count) / 2

    variables = []
    values = []
    unit_of_value = []
    # For each scored variable, the estimate keeps a description, and a dataset that gives the unit of each value.
    pieces = fitted.estimate._pieces()
    terms_by_loss = fit.minimum.objective.values(fit.minimum.theta)
    for loss, terms, (description, stored) in zip(fit.losses, terms_by_loss, pieces):
        data = np.atleast_1d(loss.data)
        values_per_term = data.size // terms.size  # A term that covers several values is shared equally among them.
        values.append(np.repeat(terms.ravel() / values_per_term, values_per_term))
        unit_of_value.append(stored["unit"].values)
        scored = Scored(
            layout=layout_of(fit.parameters.model, loss.name, data.shape),
            positions=np.arange(data.size),
            data=on_scale(data, loss.scoring.transform),
            rule=loss.scoring.rule.name,
            space=description["space"],
            scale=getattr(loss.scoring.transform, "name", ""),
        )
        variables.append(scored)
    own_unit = np.concatenate(unit_of_value)
    # A unit's penalty is shared equally among its values.
    penalty_by_value = (penalty_by_unit / np.bincount(own_unit))[own_unit]
    penalised = np.concatenate(values) + penalty_by_value
    shared_unit = np.argsort(units)[own_unit]
    # A result has leading axes for orders of the data and for Monte Carlo replicates, and here each has length 1. The
    # units take the place of the steps of a prequential score, and all of them are scored.
    return build_result(
        "penalised",
        variables,
        Terms(penalised[None, None], shared_unit[None], start=0),
        orders=np.arange(count)[None],
        warnings=fitted.estimate.warnings,
        notes=fitted.estimate.notes,
    )


def _summary(fits: Mapping[Hashable, FittedModel]) -> PlanSummary:
    """The description of the comparison that ``selection.plan`` prints. Its texts are clauses of longer sentences."""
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
        # The longest name is taken, since a model of independent values leaves "conditional" out of the same rule's.
        rule=max((fitted.estimate.rule for fitted in fits.values()), key=len),
        weights="none",
        response=" of " + " and ".join(responses),
        why_order="groups or blocks, as asked" if are_chosen else "one for each row",
        why_evidence=", since a model with a ScorePotential lacks its constant",
    )
