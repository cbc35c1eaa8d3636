"""Calibrate a model's scores when its log density is built, so that `pm.sample` gives honest intervals by default.

A `ScorePotential` puts a score into a model in place of a log likelihood. The posterior that results has an arbitrary
spread. To *calibrate* it is to fit the model, and rescale the score so that this spread matches the estimate's sampling
error.

That needs the whole model, which does not exist yet when a `ScorePotential` is added. So the Potential is wrapped in
`NeedsCalibration`, an Op that refuses to be computed. PyMC passes every Potential through the model's method
`replace_rvs_by_values` on its way into a log density. We replace that method with `CalibrateOnUse`, which first swaps
in the calibrated Potentials.

A copy that PyMC makes of the model has the ordinary method. Sampling it raises an error, and so cannot give intervals
of the wrong width.
"""

from collections.abc import Sequence

import numpy as np
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_scores.errors import ScoreError
from pymc_scores.estimation.calibration import calibrated_terms
from pymc_scores.estimation.losses import needs_calibration
from pymc_scores.estimation.sandwich import fit_sandwich
from pymc_scores.graph.copies import shared_inputs


def calibrate_on_use(model: BaseModel) -> None:
    """Make the model calibrate those of its scores that need it. It does no harm if there are none."""
    for own in (model, model.root):  # These differ if the model is nested in another.
        own.replace_rvs_by_values = CalibrateOnUse(own)


class CalibrateOnUse:
    """A replacement for one model's method `replace_rvs_by_values`, which calibrates the scores before calling it.

    The calibration is cached until the model's variables or its data change.
    """

    def __init__(self, model: BaseModel) -> None:
        self._model = model
        self._variables: list[Variable] = []
        self._data: list[np.ndarray] = []
        self._calibrated: dict[Variable, Variable] = {}

    def __call__(self, graphs: Sequence[Variable], **options: object) -> list[Variable]:
        if any(needs_calibration(var) for var in ancestors(graphs)):
            graphs = graph_replace(list(graphs), self._replacements(), strict=False)
        return type(self._model).replace_rvs_by_values(self._model, graphs, **options)

    def _replacements(self) -> dict[Variable, Variable]:
        """A map from each score's Potential to its calibrated graph, computed afresh only if the model has changed."""
        model = self._model.root
        variables = [*model.basic_RVs, *model.potentials]
        inputs = [*variables, *model.data_vars, *(model.rvs_to_values[rv] for rv in model.observed_RVs)]
        data = [var.get_value() for var in shared_inputs(inputs, blockers=[])]
        is_unchanged = variables == self._variables and all(
            np.array_equal(present, cached, equal_nan=True) for present, cached in zip(data, self._data)
        )
        if not is_unchanged:
            self._calibrated = _calibrated_potentials(model)
            self._variables = variables
            self._data = data
        return self._calibrated


def _calibrated_potentials(model: BaseModel) -> dict[Variable, Variable]:
    """For each score's Potential, the calibrated graph that takes its place.

    With these, the model has the same log density as the copy that `pms.calibrate` makes of it.
    """
    scores = [p for p in model.potentials if getattr(p.tag, "score_potential", None)]
    plain = [p.name for p in scores if not needs_calibration(p)]
    if plain:
        raise ScoreError(
            f"The scores of one model are calibrated together, but {plain} have a number as learning_rate= and the "
            'others have "auto". Give all of them the one or the other.'
        )
    try:
        fit = fit_sandwich(model)
        pieces, tails = calibrated_terms(fit)
    except ScoreError as error:
        raise ScoreError(
            f"The model cannot be sampled, since its score cannot be calibrated. {error} A number as learning_rate= "
            "gives the plain potential instead, whose intervals have no set coverage."
        ) from None

    replacements = {}
    # `pieces` has the calibrated terms of each score and of each ordinary observed variable. `tails` is one more term,
    # which pulls back a chain that is far from the estimate. Only the scores' Potentials can be replaced, so the other
    # terms are collected in `rest`, and spread evenly over the entries of the first score.
    rest = tails
    for loss, piece in zip(fit.losses, pieces):
        if loss.source in scores:  # The source of a loss is the Potential or the observed variable that it comes from.
            replacements[loss.source] = piece.sum(tuple(range(loss.source.ndim, piece.ndim)))
        else:
            # The model still holds this variable's log likelihood. Its loss is minus that, so adding it cancels it.
            rest = rest + piece.sum() + loss.terms.sum()
    replacements[scores[0]] += rest / replacements[scores[0]].size
    return {old: old.type.filter_variable(new) for old, new in replacements.items()}
