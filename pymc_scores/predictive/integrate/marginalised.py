"""Integrate a model's latent variables out, as far as each kind of computation allows.

A *latent* is a free variable such as a random effect, a hidden state or a mixture's label. A sampler does better
without them, and cannot move discrete ones at all. Which of them can go depends on the use. For example, a Kalman
filter removes hidden states only if the rows arrive in the order of time. So there is one function for each use:
`for_draws`, `for_particles`, `for_tempering` and `for_marginal_likelihood`.

Each takes a `Candidate`, which is the user's model as it was read, and returns a `Marginalised`. In between, the model
is held as `Factors`: a PyTensor graph for each prior and each likelihood. A *pass* is one rewriting of those that
removes one kind of latent. A *step* is a row, or a group of rows, that a prequential score predicts at once.
"""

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

MAX_PARAMETERS = 2000  # The particle sampler takes no more, since its moves use a dense matrix of this size.
MAX_MARGINAL_ERROR = 0.05  # A sum over a latent that is off by this much in the log likelihood gets a warning.


class Marginalised:
    """A model from which some latents have been integrated out.

    Attributes
    ----------
    candidate : Candidate
        The model with its latents.
    factors : Factors
        The priors and likelihoods that are left.
    graph : RowGraph
        Their log density, as a graph of one unconstrained parameter vector and of a choice of rows.
    names : list of str
        The observed variables that are scored.
    observed : list of Observed
        All the observed variables, with their new likelihoods.
    scored : list of int
        The places in `observed` of those that are scored.
    discrete_latents : list of str
        The discrete free variables that could not be summed out.
    passes : dict
        A description of what was integrated out, for a result's diagnostics. It is empty if nothing was.
    """

    def __init__(self, candidate: Candidate, factors: Factors, graph: RowGraph) -> None:
        self.candidate = candidate
        self.factors = factors
        self.graph = graph
        self.names = candidate.names
        self.observed = [term.observed for term in graph.terms]
        self.scored = [i for i, o in enumerate(self.observed) if o.name in self.names]
        self.discrete_latents = [p.name for p in discrete(factors)]
        self.passes = {"marginalised": "; ".join(factors.passes)} if factors.passes else {}

    @property
    def outcomes(self) -> list[Outcome]:
        """For each scored variable, the record of its rule and scale, pointed at its new likelihood in `observed`."""
        index_of = {o.name: i for i, o in enumerate(self.observed)}
        outcomes = []
        for outcome in self.candidate.outcomes:
            index = index_of[outcome.observed.name]
            outcomes.append(replace(outcome, index=index, observed=self.observed[index]))
        return outcomes

    @property
    def latents_left(self) -> list[str]:
        """The names of the latents that were not integrated out."""
        return [p.name for p in self.factors.parameters if p.name in self.candidate.latents]

    @property
    def size_as_written(self) -> int:
        """The number of parameters in the model as the user wrote it, latents included.

        If the sampler could not have run that model, since it has discrete variables or is too large, this is the
        number that are left instead.
        """
        written = self.candidate.written
        size = sum(p.size for p in written.parameters)
        if discrete(written) or size > MAX_PARAMETERS:
            return self.graph.vector.size
        return size

    def with_latents(self, thetas: np.ndarray) -> np.ndarray:
        """Parameter vectors of this model, extended to vectors of the model that still has its latents.

        The latents that were integrated out get their initial values. `thetas` and the result are unconstrained, and
        have one vector in each row.
        """
        vector = self.graph.vector
        full_vector = self.candidate.vector
        graphs = vector.bind([p.value for p in vector.parameters])  # These give each variable's value from a vector.
        names = [p.name for p in vector.parameters]
        points = []
        for theta in thetas:
            values = evaluate(graphs, {vector.theta: theta} | self._fixed_inputs)
            points.append(dict(zip(names, values)))
        by_variable = []
        for parameter in full_vector.parameters:
            by_variable.append(np.array([point.get(parameter.name, parameter.initial) for point in points]))
        return full_vector.unconstrain(by_variable, len(thetas))

    def marginal_warnings(self, thetas: np.ndarray) -> list[str]:
        """A warning for each approximate sum or integral over a latent that is too far off at some row of `thetas`."""
        vector = self.graph.vector
        inputs = self._fixed_inputs
        texts = []
        for observed in self.observed:
            marginal = observed.marginal
            if marginal is None or marginal.error is None:  # Nothing was integrated out, or it was done exactly.
                continue
            error_at = compile_function([vector.theta, *inputs], vector.bind([marginal.error]), stable=True)
            errors = np.abs([error_at(theta, *inputs.values())[0] for theta in thetas])
            error = np.fmax.reduce(errors)  # This is NaN only if all the errors are, and that too gets the warning.
            if not error < MAX_MARGINAL_ERROR:
                texts.append(
                    f"The sum over '{marginal.latent}' is off by about {error:.2g} in the log likelihood, since its "
                    "distribution is too wide or has several peaks, and the score may be off too. Narrow its prior."
                )
        return texts

    @property
    def _fixed_inputs(self) -> dict:
        """Values for the graph's inputs other than the parameters.

        These are the data, and flags that keep each hierarchy centred or non-centred as the user wrote it.
        """
        vector = self.graph.vector
        return {vector.as_written: np.ones(vector.size, bool)} | {o.value: o.data for o in self.observed}


def for_draws(candidate: Candidate) -> Marginalised:
    """The model for the joint score, which predicts each row from all the others with the user's posterior draws."""
    factors = for_joint_score(candidate.factors, candidate.names)
    return Marginalised(candidate, factors, joint_graph(factors))


def for_particles(candidate: Candidate, protocol: Protocol, backend: str | None) -> Marginalised:
    """The model for the prequential score, whose particle sampler takes in the steps in the `protocol`'s orders."""
    # A rule that integrates over the predictive density, such as Brier's, takes a group's rows one at a time.
    groups = None if any(o.rule.integrates for o in candidate.outcomes) else protocol.timeline.groups
    # A variable with a value for each step is treated as a latent. The first few steps, on which the score is only
    # conditioned, could never identify it, so nothing is lost if it is integrated out.
    factors = with_latents_from(candidate.factors, size=protocol.timeline.n_steps)
    factors = for_prequential_score(
        factors,
        candidate.names,
        groups,
        in_order=protocol.in_row_order,
        compiled=backend not in (None, "numpy"),
    )
    # A local rule, such as Hyvärinen's, varies all the values of a step together. The other rules predict one row of
    # one variable at a time.
    return _sequential(candidate, factors, together=any(o.rule.is_local for o in candidate.outcomes))


def for_tempering(candidate: Candidate, is_split: bool, keeps_latents: bool = False) -> Marginalised:
    """The model for a fractional Bayes factor, which raises the likelihood to a power.

    `is_split` is whether the first rows of a series are exempt from that power, and so must be taken apart from the
    rest. With `keeps_latents`, only the discrete latents are summed out.
    """
    if keeps_latents:
        factors = with_latents_kept(candidate.factors, candidate.names)
    else:
        factors = for_whole_likelihood(candidate.factors, candidate.names, is_split)
    return _sequential(candidate, factors, together=False)


def for_marginal_likelihood(candidate: Candidate) -> Marginalised:
    """The model for an ordinary marginal likelihood. Only the total over the rows counts, so they may be dependent."""
    factors = for_whole_likelihood(candidate.factors, candidate.names, is_split=False)
    return _sequential(candidate, with_rows_untangled(factors), together=False)


def _sequential(candidate: Candidate, factors: Factors, *, together: bool) -> Marginalised:
    """The model with a graph for the log density of each row given the earlier ones. One that is too large is refused.

    `together` is whether a row's values in all the observed variables must be open to being varied at once.
    """
    size = sum(p.initial.size for p in factors.parameters)
    if size > MAX_PARAMETERS:
        raise ScoreError(
            f"The model has {size:,} parameters, and prequential scores and Bayes factors take up to "
            f"{MAX_PARAMETERS:,}. Marginalise the latent variables or, for a score, use the joint score."
        )
    return Marginalised(candidate, factors, sequential_graph(factors, candidate.names, together))
