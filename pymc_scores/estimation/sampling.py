"""Calibrate a model's scores when its log density is built, so that `pm.sample` gives honest intervals by default.

The calibration needs the whole model, which does not exist yet when a `ScorePotential` is added. So the Potential is
wrapped in `NeedsCalibration`, which refuses to be computed. PyMC passes every Potential through the model's method
`replace_rvs_by_values` on its way into a log density, and there `CalibrateOnUse` swaps in the calibrated one.

A copy that PyMC makes of the model lacks that hook. Its Potential then refuses, and cannot give an arbitrary spread.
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
    for own in (model, model.root):
        own.replace_rvs_by_values = CalibrateOnUse(own)


class CalibrateOnUse:
    """Stands in for one model's `replace_rvs_by_values`. It keeps the calibration while the model stays as it is."""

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
        model = self._model.root
        variables = [*model.basic_RVs, *model.potentials]
        inputs = [*variables, *model.data_vars, *(model.rvs_to_values[rv] for rv in model.observed_RVs)]
        data = [var.get_value() for var in shared_inputs(inputs, blockers=[])]
        is_same_model = variables == self._variables
        if not (
            is_same_model and all(np.array_equal(now, then, equal_nan=True) for now, then in zip(data, self._data))
        ):
            self._calibrated = _calibrated_potentials(model)
            self._variables = variables
            self._data = data
        return self._calibrated


def _calibrated_potentials(model: BaseModel) -> dict[Variable, Variable]:
    """For each score, the graph that takes its place. Together they give the log density of `calibrate`'s copy."""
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
    # What belongs to no score goes with the first. An observed variable keeps its log likelihood in the model, so that
    # is taken out again here.
    rest = tails
    for loss, piece in zip(fit.losses, pieces):
        if loss.source in scores:
            replacements[loss.source] = piece.sum(tuple(range(loss.source.ndim, piece.ndim)))
        else:
            rest = rest + piece.sum() + loss.terms.sum()
    replacements[scores[0]] += rest / replacements[scores[0]].size
    return {old: old.type.filter_variable(new) for old, new in replacements.items()}
