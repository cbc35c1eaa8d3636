"""One model with what latents allow it integrated out, and its likelihood as one of rows."""

from dataclasses import replace

import numpy as np

from pymc_scores.backend.compiled import compile_function, evaluate
from pymc_scores.errors import ScoreError
from pymc_scores.graph.factors import Factors
from pymc_scores.graph.rows import RowGraph, joint_graph, sequential_graph, with_rows_untangled
from pymc_scores.marginalise.discrete import discrete
from pymc_scores.marginalise.passes import (
    for_joint_score,
    for_prequential_score,
    for_whole_likelihood,
    with_latents_from,
    with_latents_kept,
)
from pymc_scores.predictive.read.candidate import Candidate
from pymc_scores.predictive.read.outcomes import Outcome
from pymc_scores.protocol.protocol import Protocol

MAX_PARAMETERS = 2000  # of the prequential score, whose moves use a dense metric
MAX_MARGINAL_ERROR = 0.05


class Marginalised:
    def __init__(self, candidate: Candidate, factors: Factors, graph: RowGraph) -> None:
        self.candidate = candidate
        self.factors = factors
        self.graph = graph
        self.names = candidate.names
        self.observed = [term.observed for term in graph.terms]
        self.scored = [i for i, o in enumerate(self.observed) if o.name in self.names]
        self.discrete_latents = [p.name for p in discrete(factors)]
        self.passes = {"marginalised": "; ".join(factors.passes)} if factors.passes else {}  # for the diagnostics

    @property
    def outcomes(self) -> list[Outcome]:
        """The candidate's, each with its variable as it is now."""
        places = {o.name: {"index": i, "observed": o} for i, o in enumerate(self.observed)}
        return [replace(o, **places[o.observed.name]) for o in self.candidate.outcomes]  # type: ignore[arg-type]

    @property
    def latents_left(self) -> list[str]:
        return [p.name for p in self.factors.parameters if p.name in self.candidate.latents]

    @property
    def size_as_written(self) -> int:
        """Continuous latents count as long as the sampler could have moved them."""
        size = sum(p.size for p in self.candidate.written.parameters)
        return self.graph.vector.size if discrete(self.candidate.written) or size > MAX_PARAMETERS else size

    def with_latents(self, thetas: np.ndarray) -> np.ndarray:
        """The same points among the candidate's parameters, with the latents that are gone at their initial values."""
        vector = self.graph.vector
        whole = self.candidate.vector
        graphs = vector.bind([p.value for p in vector.parameters])
        names = [p.name for p in vector.parameters]
        values = [dict(zip(names, evaluate(graphs, {vector.theta: theta} | self._data))) for theta in thetas]
        draws = [np.array([own.get(p.name, p.initial) for own in values]) for p in whole.parameters]
        return whole.unconstrain(draws, len(thetas))

    def marginal_warnings(self, thetas: np.ndarray) -> list[str]:
        """Whether the sums and integrals over latents hold at these parameters."""
        vector = self.graph.vector
        texts = []
        point = self._data
        for m in (o.marginal for o in self.observed if o.marginal and o.marginal.error is not None):
            function = compile_function([vector.theta, *point], vector.bind([m.error]), stable=True)
            errors = np.abs([function(theta, *point.values())[0] for theta in thetas])
            error = np.fmax.reduce(errors)
            if not error < MAX_MARGINAL_ERROR:
                texts.append(
                    f"The sum over '{m.latent}' is off by about {error:.2g} in the log likelihood, since its "
                    "distribution is too wide or has several peaks, and the score may be off too. Narrow its prior."
                )
        return texts

    @property
    def _data(self) -> dict:
        vector = self.graph.vector
        return {vector.as_written: np.ones(vector.size, bool)} | {o.value: o.data for o in self.observed}


def for_draws(candidate: Candidate) -> Marginalised:
    factors = for_joint_score(candidate.factors, candidate.names)
    return Marginalised(candidate, factors, joint_graph(factors))


def for_particles(candidate: Candidate, protocol: Protocol, backend: str | None) -> Marginalised:
    # A rule that integrates the predictive takes a group's rows one at a time.
    groups = None if any(o.rule.integrates for o in candidate.outcomes) else protocol.timeline.groups
    # No start could identify a variable with a value for each step, so nothing is lost if it goes too.
    factors = for_prequential_score(
        with_latents_from(candidate.factors, protocol.timeline.n_steps),
        candidate.names,
        groups,
        in_order=protocol.in_row_order,
        compiled=backend not in (None, "numpy"),
    )
    # A local rule varies a whole step, and the others predict one row of one variable at a time.
    return _sequential(candidate, factors, any(o.rule.is_local for o in candidate.outcomes))


def for_tempering(candidate: Candidate, is_split: bool, keeps_latents: bool = False) -> Marginalised:
    """`is_split` is whether the first rows of a series are taken apart from the rest."""
    factors = candidate.factors
    names = candidate.names
    factors = with_latents_kept(factors, names) if keeps_latents else for_whole_likelihood(factors, names, is_split)
    return _sequential(candidate, factors, together=False)


def for_marginal_likelihood(candidate: Candidate) -> Marginalised:
    factors = for_whole_likelihood(candidate.factors, candidate.names, is_split=False)
    return _sequential(candidate, with_rows_untangled(factors), together=False)


def _sequential(candidate: Candidate, factors: Factors, together: bool) -> Marginalised:
    size = sum(p.initial.size for p in factors.parameters)
    if size > MAX_PARAMETERS:
        raise ScoreError(
            f"The model has {size:,} parameters, and the prequential score takes up to {MAX_PARAMETERS:,}. "
            "Marginalise the latent variables, or use the joint score."
        )
    return Marginalised(candidate, factors, sequential_graph(factors, candidate.names, together))
