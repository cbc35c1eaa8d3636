"""One model, read for one kind of predictive score."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.extra_ops import CumOp

from pymc_scores.backend.compiled import compile_function
from pymc_scores.backend.graphs import simplified
from pymc_scores.checks.density import check_density, require_proper
from pymc_scores.checks.independence import is_coupled
from pymc_scores.checks.support import find_support
from pymc_scores.errors import ScoreError
from pymc_scores.graph.censoring import with_tails_as_censored
from pymc_scores.graph.density import DensityGraph
from pymc_scores.graph.factors import Factors, Observed
from pymc_scores.graph.families import family
from pymc_scores.graph.model import Model, as_pymc_model, named_column
from pymc_scores.graph.operations import depends_on, has_break, predictors
from pymc_scores.graph.reading import read_model
from pymc_scores.graph.rows import RowGraph, joint_graph, sequential_graph
from pymc_scores.graph.surfaces import continued_off_surfaces
from pymc_scores.marginalise.discrete import discrete
from pymc_scores.marginalise.passes import for_joint_score, for_prequential_score
from pymc_scores.results.cautions import has_sorted_column
from pymc_scores.results.timeline import Groups, Timeline
from pymc_scores.rules import Log, Rule, Tsallis
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.choice import SupportLike, parse_support
from pymc_scores.spaces.responses import named_response
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.spaces.surface import Surface
from pymc_scores.validation import ByName, for_variable, require_known

MAX_PARAMETERS = 2000  # of the prequential score, whose moves use a dense metric
MAX_MARGINAL_ERROR = 0.05
MAX_DENSE = {"prequential": 2000, "joint": 5000}
LATENT_SERIES = ("RandomWalk", "AutoRegressive", "EulerMaruyama", "GARCH11", "DiscreteMarkovChain")

type Names = str | Sequence[str] | None


@dataclass(frozen=True, eq=False)
class PreparedModel:
    model: Model
    kind: str
    names: list[str]  # of the variables scored
    as_written: Factors
    factors: Factors  # with latents integrated out
    graph: RowGraph
    responses: dict[str, Transform | None]
    stated: dict[str, Space]  # from support=, for the variables that are not a function of the response
    probes: np.ndarray  # parameter vectors at which to inspect the densities

    @property
    def observed(self) -> list[Observed]:
        return [term.observed for term in self.graph.terms]

    @property
    def scored(self) -> list[int]:
        return [i for i, o in enumerate(self.observed) if o.name in self.names]

    @property
    def n_parameters(self) -> int:
        """What the start must outlast. Continuous latents count as long as the sampler could have moved them."""
        size = sum(p.size for p in self.as_written.parameters)
        return self.graph.vector.size if discrete(self.as_written) or size > MAX_PARAMETERS else size

    @property
    def marginalised(self) -> dict[str, str]:
        """The passes that ran, as an entry for a result's diagnostics."""
        return {"marginalised": "; ".join(self.factors.passes)} if self.factors.passes else {}

    @property
    def discrete_latents(self) -> list[str]:
        return [p.name for p in discrete(self.factors)]

    @property
    def series(self) -> str | None:
        """Why the order of the rows is part of the model, if it is."""
        for o in self.observed:
            if o.in_time_order:
                return f"'{o.name}' is a time series"
        for o in self.observed:
            if o.marginal and o.marginal.by_position:
                return f"'{o.marginal.latent}' is a position in the rows"
        for o in self.as_written.observed:
            sums = [v for v in ancestors([o.logp]) if v.owner and isinstance(v.owner.op, CumOp)]
            for p in self.as_written.parameters:
                is_process = family(p.dist) in LATENT_SERIES or depends_on(sums, p.value)
                if (
                    is_process
                    and p.initial.shape
                    and abs(len(p.initial) - o.n_rows) <= 2
                    and depends_on([o.logp], p.value)
                ):
                    return f"'{p.name}' is a latent series"
        return None

    @property
    def is_sorted_by_predictor(self) -> bool:
        tables = (t for o in self.as_written.observed for t in predictors([o.logp], len(o.data)) if t.dtype.kind == "f")
        return any(map(has_sorted_column, tables))

    @cached_property
    def densities(self) -> dict[int, DensityGraph]:
        """Each hand-written density, split into the smallest observations that are independent."""
        vector, found = self.graph.vector, {}
        for i, o in ((i, o) for i, o in enumerate(self.observed) if not o.support.declared):
            fixed = {other.value: pt.constant(other.data) for other in self.observed if other is not o}
            fixed[vector.as_written] = pt.constant(np.ones(vector.size, bool))
            logp = clone_replace(vector.bind([o.logp])[0], fixed)
            for ndim in range(logp.ndim, -1, -1):
                summed = logp.sum(axis=list(range(ndim, logp.ndim))) if ndim < logp.ndim else logp
                found[i] = DensityGraph(o.name, summed, o.value, o.data, [vector.theta])
                if not is_coupled(found[i], [self.probes[0]], o.space):
                    break
        return found

    @cached_property
    def supports(self) -> list[Space]:
        """The sample space of each observed variable, as the model itself sees it."""
        supports = [o.space for o in self.observed]
        for i, density in self.densities.items():
            o = self.observed[i]
            if o.name in self.stated:
                supports[i] = o.shaped(replace(self.stated[o.name], obstacle=o.support.obstacle))
            else:
                supports[i] = o.shaped(find_support(density, list(self.probes[:, None]), o.space))
        return supports

    def check(self, rules: dict[int, Rule], thetas: np.ndarray) -> list[str]:
        """Refuse a density on which its rule is not proper, or whose normaliser is missing. Returns notes."""
        notes = []
        for i, (o, support) in enumerate(zip(self.observed, self.supports)):
            rule, points = rules.get(i), list(thetas[:, None])
            notes += check_density(o.name, support, rule, self.densities.get(i), points, is_likelihood=True)
            notes += self._rounding_notes(o.name, support) if isinstance(support, Surface) else []
            if isinstance(rule, Tsallis) and o.marginal and o.marginal.alone is not None:
                raise ScoreError(
                    f"The {type(rule).__name__} score takes one number at a time, and '{o.name}' is multivariate. "
                    'Use rule="log".'
                )
            if not (isinstance(rule, Tsallis) and self.kind == "prequential"):  # which predicts it before its children
                require_proper(o.name, self._obstacle_in_children(o), rule)
        return notes

    def marginal_warnings(self, thetas: np.ndarray) -> list[str]:
        """Whether the sums and integrals over latents hold at these parameters."""
        vector, texts = self.graph.vector, []
        point = {vector.as_written: np.ones(vector.size, bool)} | {o.value: o.data for o in self.observed}
        for m in (o.marginal for o in self.observed if o.marginal and o.marginal.error is not None):
            function = compile_function([vector.theta, *point], vector.bind([m.error]), stable=True)
            errors = np.abs([function(theta, *point.values())[0] for theta in thetas])
            if not (error := np.fmax.reduce(errors)) < MAX_MARGINAL_ERROR:
                texts.append(
                    f"The sum over '{m.latent}' is off by about {error:.2g} in the log likelihood, since its "
                    "distribution is too wide or has several peaks, and the score may be off too. Narrow its prior."
                )
        return texts

    def _rounding_notes(self, name: str, surface: Surface) -> list[str]:
        (as_given,) = (o.data for o in self.as_written.observed if o.name == name)
        if (notes := surface.rounding_notes(name, as_given)) and self.kind == "joint":
            raise ScoreError(
                f"The rows of '{name}' are rounded, and the draws were fitted to them as they stand. Divide each row "
                f"by its {surface.radii}, and sample again."
            )
        return notes

    def _obstacle_in_children(self, parent: Observed) -> str | None:
        """Why another variable's density is not smooth in this one, if it is not."""
        for child in (o for o in self.observed if o is not parent and depends_on([o.logp], parent.value)):
            if child.support.obstacle and not child.support.discrete:
                return f"is a parent of '{child.name}', which {child.support.obstacle}"
            inputs = child.dist.owner.inputs if child.dist is not None and child.support.declared else [child.logp]
            tensors = [simplified(v) for v in inputs if hasattr(v.type, "broadcastable")]
            if not parent.support.discrete and has_break(tensors, parent.value):
                return f"enters the density of '{child.name}' through a kink or a jump"
        return None

    def timeline(self, groups: Groups) -> Timeline:
        present: dict[Hashable, np.ndarray] = {}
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


def prepare(
    model: Model,
    kind: str = "prequential",
    var_names: Names = None,
    support: ByName[SupportLike | None] = None,
    response: ByName[ScaleLike] = None,
    potentials: Mapping[str, str] | None = None,
    groups: Groups = None,
    rule: RuleLike = "auto",
    reordered: bool = False,
    backend: str | None = None,
) -> PreparedModel:
    """Read a model into a private copy, integrate out what latents allow it, and make its likelihood one of rows."""
    as_written = read_model(as_pymc_model(model), potentials, MAX_DENSE[kind])
    is_log = rule == "log" or isinstance(rule, Log)
    if is_log:
        as_written = with_tails_as_censored(as_written)
    censored = [o.name for o in as_written.observed if o.is_censored]
    names = _scored_names([o.name for o in as_written.observed], var_names)
    require_known(response, "response", names)
    if censored and not (is_log and kind == "prequential" and var_names is None):
        raise ScoreError(
            f"'{censored[0]}' holds censored rows, so the events alone are a biased sample. Score all rows by the "
            'prequential score, with rule="log" and without var_names=.'
        )
    responses = {
        name: None if name in censored else named_response(for_variable(response, name, None)) for name in names
    }
    stated = {}
    for o in as_written.observed:
        given = for_variable(support, o.name, None) if o.name in names or isinstance(support, Mapping) else None
        if given is not None and not responses.get(o.name) and not o.is_censored:
            stated[o.name] = _checked_against(o, parse_support(given))
    observed = [_reading_canonical(o, stated.get(o.name, o.support)) for o in as_written.observed]
    factors = continued_off_surfaces(replace(as_written, observed=observed), stated)
    if kind == "joint":
        if series := [o.name for o in observed if o.state_space]:
            raise ScoreError(
                f"'{series[0]}' is a state-space model, which has no joint score. Use the prequential score."
            )
        factors = for_joint_score(factors, names)
    else:
        steps = _groups_scored_at_once(model, factors, groups, rule)
        in_order, compiled = groups is None and not reordered, backend not in (None, "numpy")
        factors = for_prequential_score(factors, names, steps, in_order=in_order, compiled=compiled)
        _require_samplable(factors)
    graph = joint_graph(factors) if kind == "joint" else sequential_graph(factors, names)
    probes = graph.vector.initial + np.random.default_rng(0).uniform(-0.3, 0.3, (3, graph.vector.size))
    return PreparedModel(model, kind, names, as_written, factors, graph, responses, stated, probes)


def _checked_against(observed: Observed, stated: Space) -> Space:
    own = observed.support
    if not own.declared and observed.data.dtype.kind != "f" and not stated.discrete:
        raise ScoreError(
            f"'{observed.name}' is stored as integers, so its density has no derivative in it. Pass the data as floats."
        )
    if own.declared and (
        stated.discrete != own.discrete or own.kind != stated.kind in ("circular", "simplex", "sphere")
    ):
        raise ScoreError(
            f"support= contradicts the distribution of '{observed.name}', which lives on {own}. Drop it, or "
            "change the likelihood."
        )
    return stated


def _reading_canonical(observed: Observed, space: Space) -> Observed:
    """The variable with a density that takes the data as the user holds them, such as angles from 0 to 2π."""
    if space.kind != "circular" or np.array_equal(space.canonical(observed.data), observed.data):
        return observed
    fresh = observed.value.type()
    logp = clone_replace(
        clone_replace(observed.logp, {observed.value: fresh}), {fresh: space.canonical(observed.value)}
    )
    return replace(observed, logp=logp)


def _groups_scored_at_once(model: Model, factors: Factors, groups: Groups, rule: RuleLike) -> np.ndarray | None:
    """The group of each row, unless the Brier rule may be used, which takes a group's rows one at a time."""
    has_categories = any(o.space.binary or o.space.kind == "categories" for o in factors.observed)
    if groups is None or isinstance(rule, Tsallis) or rule == "brier" or (rule == "auto" and has_categories):
        return None
    return pd.factorize(np.ravel(named_column(model, groups) if isinstance(groups, str) else groups))[0]


def _require_samplable(factors: Factors) -> None:
    if (size := sum(p.initial.size for p in factors.parameters)) > MAX_PARAMETERS:
        raise ScoreError(
            f"The model has {size:,} parameters, and the prequential score takes up to {MAX_PARAMETERS:,}. "
            "Marginalise the latent variables, or use the joint score."
        )


def _scored_names(observed: list[str], var_names: Names) -> list[str]:
    names = observed if var_names is None else [var_names] if isinstance(var_names, str) else list(var_names)
    if not names or not all(isinstance(name, str) and name in observed for name in names):
        raise ScoreError(f"var_names={var_names!r} must name some of the observed variables, {observed}.")
    return names
