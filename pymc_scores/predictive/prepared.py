"""One model, read and vetted for one kind of predictive score."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_scores.checks.smoothness import JUMP
from pymc_scores.errors import ScoreError
from pymc_scores.graph.custom import CustomDensity, unsmooth_child
from pymc_scores.graph.factors import Observed
from pymc_scores.graph.families import ATOM, CONSTRAINED, Space, family, parse_support
from pymc_scores.graph.model import as_pymc_model, named_column
from pymc_scores.graph.reading import read_model
from pymc_scores.graph.rows import joint_graph, sequential_graph
from pymc_scores.marginalise.gaussian import without_gaussian_latents
from pymc_scores.results.timeline import Timeline
from pymc_scores.rules import Brier, Log, Rule
from pymc_scores.spaces.scales import named_transform
from pymc_scores.validation import for_variable, require_known

MAX_PARAMETERS = 2000  # of the prequential score, whose moves use a dense metric
MAX_DENSE = {"prequential": 2000, "joint": 5000}


class PreparedModel:
    """`scored` indexes the graph's terms. `probes` are parameter vectors at which to inspect densities."""

    def __init__(
        self, model: Any, kind: str, var_names: Any, response: Any, potentials: Mapping[str, str] | None
    ) -> None:
        self.model, self.kind, self.warnings = model, kind, list[str]()
        self.as_written = read_model(as_pymc_model(model), potentials, MAX_DENSE[kind])
        self.names = _scored_names([o.name for o in self.as_written.observed], var_names)
        self.factors = without_gaussian_latents(self.as_written)
        self.discrete_latents = [p.name for p in self.factors.parameters if p.initial.dtype.kind != "f"]
        if kind == "prequential":
            self._require_samplable()
        self.graph = joint_graph(self.factors) if kind == "joint" else sequential_graph(self.factors, self.names)
        self.observed = [term.observed for term in self.graph.terms]
        self.scored = [i for i, o in enumerate(self.observed) if o.name in self.names]
        require_known(response, "response", self.names)
        self.responses = {
            i: named_transform(for_variable(response, self.observed[i].name, None), "response") for i in self.scored
        }
        initial = self.graph.vector.initial
        self.probes = initial + np.random.default_rng(0).uniform(-0.3, 0.3, (3, len(initial)))
        self._custom = {
            i: CustomDensity(self.graph, term)
            for i, term in enumerate(self.graph.terms)
            if not term.observed.support.declared
        }
        self.supports: list[Space] = []

    @property
    def n_parameters(self) -> int:
        return sum(int(np.prod(p.unconstrained.type.shape)) for p in self.as_written.parameters)

    def _require_samplable(self) -> None:
        if self.discrete_latents:
            raise ScoreError(
                f"The prequential sampler moves by gradients, and {self.discrete_latents} are discrete. Marginalise "
                "them, with pm.Mixture or pymc_extras.marginalize, or use the joint score."
            )
        if (size := sum(p.initial.size for p in self.factors.parameters)) > MAX_PARAMETERS:
            raise ScoreError(
                f"The model has {size:,} parameters, and the prequential score takes up to {MAX_PARAMETERS:,}. "
                "Marginalise the latent variables, or use the joint score."
            )

    def find_supports(self, given: Any, warn: bool) -> None:
        """Settle the sample space of each observed variable, as the model itself sees it."""
        self.supports = []
        for i, o in enumerate(self.observed):
            stated = for_variable(given, o.name, None) if i in self.scored or isinstance(given, Mapping) else None
            stated = None if stated is None or self.responses.get(i) else parse_support(stated)
            support = o.support
            if i in self._custom and stated is not None:
                if o.data.dtype.kind != "f" and not stated.discrete:
                    raise ScoreError(
                        f"'{o.name}' is stored as integers, so its density has no derivative in it. Pass the data "
                        "as floats."
                    )
                support = replace(stated, obstacle=support.obstacle)
            elif i in self._custom:
                support = self._custom[i].support(self.probes)
                self.warnings += _guessed_support(o, support) if warn and i in self.scored else []
            elif stated is not None and _contradicts(stated, support):
                raise ScoreError(
                    f"support= contradicts the distribution of '{o.name}', which lives on {support}. Drop it, or "
                    "change the likelihood."
                )
            self.supports.append(support)

    def audit(self, rules: dict[int, Rule], thetas: np.ndarray) -> None:
        """Refuse a density on which its rule is not proper, or whose normaliser is missing."""
        for i, (o, support) in enumerate(zip(self.observed, self.supports)):
            rule, custom = rules.get(i), self._custom.get(i)
            obstacle = support.obstacle or (custom.obstacle(thetas, support) if custom else None)
            if rule is not None and not isinstance(rule, Log):
                smooth_children = isinstance(rule, Brier) and self.kind == "prequential"
                cause = obstacle or (None if smooth_children else unsmooth_child(self.graph, self.graph.terms[i]))
                if cause:
                    where = "" if self.kind == "prequential" else " in pms.prequential_score, or az.loo"
                    raise ScoreError(
                        f"'{o.name}' {cause}, so the {rule.name} score would not be proper, or not right. "
                        f'Use rule="log"{where}.'
                    )
            # Tied values at a jump are censored ones, whose probability no integral would count.
            has_atom = obstacle == ATOM or (obstacle == JUMP and len(np.unique(o.data)) < o.data.size)
            if custom and not has_atom and obstacle != CONSTRAINED:
                custom.require_normalised(thetas, support, exactly=isinstance(rule, Log | Brier))

    def timeline(self, groups: Any) -> Timeline:
        present: dict[Any, np.ndarray] = {}
        for i in self.scored:
            o = self.observed[i]
            present.setdefault(self.graph.dimensions[i], np.zeros(o.n_rows, bool))[o.rows] = True
        return Timeline(present, named_column(self.model, groups) if isinstance(groups, str) else groups)

    def steps(self, timeline: Timeline, order: np.ndarray) -> list[np.ndarray]:
        """The step of each row of each observed variable. Those on other dimensions are spread evenly."""
        steps = timeline.steps(order)
        return [
            steps[timeline.offsets[dimension] + o.rows]
            if dimension in timeline.offsets
            else ((o.rows + 0.5) / o.n_rows * timeline.n_steps).astype(int)
            for o, dimension in zip(self.observed, self.graph.dimensions)
        ]


def _contradicts(stated: Space, own: Space) -> bool:
    return stated.discrete != own.discrete or (stated.kind == "circular" and own.kind != "circular")


def _scored_names(observed: list[str], var_names: Any) -> list[str]:
    names = observed if var_names is None else [var_names] if isinstance(var_names, str) else list(var_names)
    if not names or not all(isinstance(name, str) and name in observed for name in names):
        raise ScoreError(f"var_names={var_names!r} must name some of the observed variables, {observed}.")
    return names


def _guessed_support(observed: Observed, support: Space) -> list[str]:
    y = observed.data
    hand_written = observed.dist is None or family(observed.dist) == "CustomDist"
    trait = "integers" if (y == np.round(y)).all() else "positive" if (y > 0).all() else None
    if not hand_written or trait is None:
        return []
    return [
        f"The support of '{observed.name}' is not declared and its data are all {trait}; it was taken to be "
        f'{support}. The score depends on it, so pass support="real", "positive", "unit", "counts" or the bounds.'
    ]
