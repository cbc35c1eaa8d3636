"""A record of the choices that `select` made in comparing some models, which ``print(selection.plan)`` shows.

A selection gives each model a Bayes factor and a score, and the record has the choices for both:

- Under improper priors, a Bayes factor (the *evidence*) first spends some data on making the priors proper: either a
  *fraction* of the likelihood, or *training samples* of a few rows.
- The prequential score predicts the data one *step* (a row, or a group of rows) at a time from the steps before it,
  and adds up the losses under a scoring *rule*. The first steps, the *start*, are not scored. The sum is averaged over
  several *orders* of the steps.
- If some model has a `ScorePotential` in place of a likelihood, there are no Bayes factors, and the score is the
  *penalised* one: the model's least total loss over its parameters, plus a penalty for them like that of BIC.

This file makes none of those choices. It only holds and prints them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import pandas as pd

from pymc_scores.results.table import index_of
from pymc_scores.results.text import as_html, counted, rounded

# The parts that a model's unobserved variables can play. Each is a column of the printed plan.
ROLES = ("parameters", "hyperparameters", "latents", "Potentials taken as priors")


@dataclass(frozen=True, repr=False)
class PlanSummary:
    """The decisions behind a selection, and the reason for each. Print it to see them as a table.

    Attributes
    ----------
    models : list
        The names. `sizes`, `variables` and `observations` have an entry for each.
    sizes : list of numbers
        Each model's number of parameters, without its latent variables, such as group effects.
    variables : list of dict
        For each role, such as "latents", the names of the model's variables that have it.
    rule : str
        The name of the scoring rule.
    weights : "auto", "given" or "none"
        How the steps' losses are weighted. The automatic weights remove the units of the data.
    score : "prequential" or "penalised"
        It is the penalised one if some model has a `ScorePotential`. Its `steps` are then the independent units.
    start, steps, orders : int
        The steps that are conditioned on, those that are scored, and the number of orders. All are 0 without a score.
    evidence : "fractional", "intrinsic", "partial", "ordinary" or None
        The kind of Bayes factor.
    observations : list of int
        Each model's n in the fraction d/n, for d parameters. Empty unless the Bayes factors are fractional.
    is_n_given : bool
        Whether that n came from ``n_obs=``, and was not counted from the data.
    fractions : list of float
        The least and the largest that were used.
    training_steps, training_samples : int
        The size of each training sample, and their number. Both are 0 unless the Bayes factors use them.

    Examples
    --------
    >>> import numpy as np, pymc_scores as pms
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> plan = pms.exact.select({"level": x**0, "line": np.c_[x**0, x]}, x + noise, random_seed=1).plan
    >>> plan.rule, plan.start, plan.evidence, plan.fractions
    ('hyvarinen', 7, 'fractional', [0.03, 0.03])
    """

    models: Sequence[Hashable]
    sizes: Sequence[float]
    variables: Sequence[dict[str, list[str]]]
    rule: str
    weights: Literal["auto", "given", "none"]
    score: Literal["prequential", "penalised"] = "prequential"
    # These four are clauses that the printed plan puts into its sentences, such as " of 'y'" or ", as asked".
    response: str = ""
    why_rule: str = ""
    why_order: str = ""
    why_evidence: str = ""
    start: int = 0
    steps: int = 0
    orders: int = 0
    evidence: str | None = None
    observations: Sequence[int] = ()
    is_n_given: bool = False
    fractions: Sequence[float] = ()
    training_steps: int = 0
    training_samples: int = 0

    @property
    def step(self) -> str:
        """The word for what one term of the score belongs to: "step", or "unit" for a penalised score."""
        return "unit" if self.score == "penalised" else "step"

    def in_order(self, names: Sequence[Hashable]) -> Self:
        """The same plan, with its models listed in another order."""
        places = [self.models.index(name) for name in names]
        return replace(
            self,
            models=list(names),
            sizes=[self.sizes[k] for k in places],
            variables=[self.variables[k] for k in places],
            observations=[self.observations[k] for k in places] if self.observations else [],
        )

    def _decisions(self) -> dict[str, str]:
        """The lines of the printed plan, each under its label."""
        return self._of_evidence() | self._of_score()

    def _of_evidence(self) -> dict[str, str]:
        if self.evidence is None:
            return {"Bayes factor": f"none{self.why_evidence}"}
        rows = {"Bayes factor": f"{self.evidence}{self.why_evidence}"}
        if self.observations:
            source = "as n_obs= gave" if self.is_n_given else "counted from the data; n_obs= sets another number"
            rows["Observations"] = f"{_span(self.observations, digits=12)}, {source}"
        if self.fractions:
            rows["Fraction"] = f"{_span(self.fractions, digits=2)}, the minimal one for the larger model of a pair"
        if self.training_samples:
            rows["Training"] = f"{counted(self.training_samples, 'sample')} of {counted(self.training_steps, 'step')}"
        return rows

    def _of_score(self) -> dict[str, str]:
        if not self.steps:
            return {"Score": "none, since its start would take all the rows"}
        if self.score == "penalised":
            # K is the Hessian of the total score, and J is the sum of the outer products of the units' gradients.
            return {
                "Score": f"the least {self.rule} score{self.response}, plus ½ tr(K⁻¹J) log n for its parameters",
                "Units": f"n = {self.steps:,}, {self.why_order}",
            }
        weights = {"auto": "automatic, which frees the score of units", "given": "as given", "none": "none"}
        return {
            "Score": f"the prequential {self.rule} score{self.response}{self.why_rule}",
            "Weights": weights[self.weights],
            "Start": f"{counted(self.start, 'step')}, which leaves {self.steps} to score",
            "Orders": f"{self.orders}, {self.why_order}",
        }

    def _roles(self) -> pd.DataFrame:
        """A table with a row for each model: its size, and the names of its variables in each role."""
        columns = {"size": [rounded(size, digits=6) for size in self.sizes]}
        for role in ROLES:
            if any(own.get(role) for own in self.variables):
                columns[role] = [", ".join(own.get(role, ())) for own in self.variables]
        return pd.DataFrame(columns, index_of(self.models))

    def __repr__(self) -> str:
        decisions = self._decisions()
        width = max(map(len, decisions)) + 2
        lines = [f"{label:<{width}}{text}" for label, text in decisions.items()]
        return "\n".join([*lines, "", self._roles().to_string()])

    def _repr_html_(self) -> str:
        lines = [f"{label}: {text}" for label, text in self._decisions().items()]
        with pd.option_context("display.max_colwidth", None):
            return as_html(lines, self._roles().to_html(escape=True))


def _span(values: Sequence[float], digits: int) -> str:
    """The range of the values as text, such as "2 to 5", or one number if both ends print alike."""
    ends = (f"{value:.{digits}g}" for value in (min(values), max(values)))
    return " to ".join(dict.fromkeys(ends))
