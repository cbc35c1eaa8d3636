"""Choose which kind of Bayes factor the models get, record why, and hand the work to the file for that kind.

A model's *evidence* is its log marginal likelihood, and a log Bayes factor is the difference of two. Under an improper
prior the evidence has an arbitrary constant, which the first three kinds cancel:

- The *fractional* factor makes the prior proper with a small power of the likelihood, which is said to be *tempered*.
- The *partial* factor makes it proper with a few rows, a *training sample*. The evidence is then minus the log score of
  the other rows, each predicted from those before it, so its plan is that of a score (a `Scoring`).
- The *intrinsic* factor averages the log of the partial one over random training samples.
- The *ordinary* factor takes the priors as they are written.

The default is the fractional factor. Training samples are used if it does not exist, or if one model has fixed effects
where another has random ones (*latents*), since the fractional factor would then favour the fixed effects.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.evidence.fractional import FractionalPlan, fractional_evidence, plan_fractional
from pymc_scores.evidence.hierarchies import Rivalry, rivalries
from pymc_scores.evidence.ordinary import OrdinaryPlan, ordinary_evidence, plan_ordinary
from pymc_scores.evidence.tempered import LatentsLeft, temper
from pymc_scores.evidence.training import plan_training, training_evidence
from pymc_scores.predictive.options import Compute, Reading
from pymc_scores.predictive.prequential import Scoring
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.start.examiner import NoStart
from pymc_scores.predictive.start.training import require_spare_rows
from pymc_scores.protocol.evidence import EvidenceRequest, NoFraction
from pymc_scores.protocol.protocol import Protocol
from pymc_scores.results.evidence import Evidence
from pymc_scores.workers.pool import Workers

# The Bayes factors take their random numbers from this stream, so that they are independent of those of the scores.
EVIDENCE_STREAM = 0


class NoEvidence(ScoreError):
    """The models have no fair Bayes factor of any kind, though they may have scores."""


@dataclass(frozen=True, eq=False)
class EvidencePlan:
    """The chosen kind of Bayes factor, with the models prepared for it and the messages about the choice."""

    method: FractionalPlan | OrdinaryPlan | Scoring  # A `Scoring` stands for training samples.
    reason: str = ""  # a clause for the printed plan, such as ", as asked", that says why this kind was chosen
    cautions: Sequence[str] = ()  # warnings that bear on all the models
    notes: Sequence[str] = ()  # remarks that are not warnings

    @property
    def kind(self) -> str:
        """One of "fractional", "ordinary", "intrinsic" and "partial"."""
        if isinstance(self.method, FractionalPlan):
            return "fractional"
        if isinstance(self.method, OrdinaryPlan):
            return "ordinary"
        n_training_samples = len(self.method.start.orders)  # Each order of the rows begins with its own sample.
        return "intrinsic" if n_training_samples > 1 else "partial"

    @property
    def warnings(self) -> dict[Hashable, list[str]]:
        """Each model's own warnings, as far as they are known before sampling."""
        return self.method.warnings


def model_evidence(plan: EvidencePlan | None, workers: Workers) -> Evidence | None:
    """Compute each model's evidence of the kind that was planned. Without a plan, it is None."""
    if plan is None:
        return None
    if isinstance(plan.method, FractionalPlan):
        evidence = fractional_evidence(plan.method, workers)
    elif isinstance(plan.method, OrdinaryPlan):
        evidence = ordinary_evidence(plan.method, workers)
    else:
        evidence = training_evidence(plan.method, workers)
    return replace(evidence, cautions=[*plan.cautions, *evidence.cautions], notes=[*plan.notes, *evidence.notes])


@dataclass(frozen=True, eq=False)
class EvidencePlanner:
    """Chooses the kind of Bayes factor for a set of models, and prepares them for it. Call `plan`."""

    candidates: Candidates  # the models as they were read, by name
    reading: Reading  # the user's options on how to understand the models and their data
    protocol: Protocol  # the orders of the rows that all the models share, and the user's start=, order= and shuffles=
    # The user's arguments on the Bayes factor. `kind` is the factor asked for, and `argument` is the keyword that asked
    # for it, for messages. `n_obs` is the n of a fraction m/n.
    request: EvidenceRequest
    compute: Compute  # the seed, the backend, and the numbers of particles and chains
    workers: Workers
    scoring: Scoring | None  # the models as compiled for their scores, if they were; these are reused where possible
    fits: Mapping[Hashable, xr.DataTree | None]  # the posterior draws, which only the ordinary factor uses

    def plan(self) -> EvidencePlan:
        """The plan for the kind that the user asked for. For "auto", it raises `NoEvidence` if no kind will do."""
        if self.request.kind == "auto":
            return self._automatic()
        if self.request.kind == "fractional":
            return self._fractional_as_asked()
        if self.request.kind == "ordinary":
            return self._ordinary_as_asked()
        return self._training_as_asked()

    def _automatic(self) -> EvidencePlan:
        """The fractional factor, or training samples if that would be unfair to random effects or does not exist."""
        unfair_pairs = rivalries(self.candidates)
        if unfair_pairs:
            return self._hierarchy_against_fixed_effects(unfair_pairs[0])
        try:
            return EvidencePlan(self._fractional())
        except NoFraction as error:
            why_no_fraction = str(error)
        try:
            training = self._training(self.candidates)
        except ScoreError as error:
            raise NoEvidence(f"{why_no_fraction} Training samples cannot be had either. {error}") from None
        return EvidencePlan(
            training,
            reason=", since there is no fractional one: see the notes",
            cautions=self._cautions_on_n_obs(),
            notes=[f"{why_no_fraction} So the Bayes factors are from training samples."],
        )

    def _hierarchy_against_fixed_effects(self, rivalry: Rivalry) -> EvidencePlan:
        """Training samples, for models of which one has fixed effects where another has random ones.

        `rivalry` names the two, and prints as "'b' has fixed effects where 'a' has latents".
        """
        # Fixed effects need a row from every group, so a sample is made of single rows even if the user gave groups=.
        by_rows = {
            name: replace(own, groups=None) if own.groups is not None else own for name, own in self.candidates.items()
        }
        try:
            require_spare_rows(by_rows)
            training = self._training(by_rows)
        except NoStart:  # This means that no rows would be left after the training sample.
            raise NoEvidence(
                f"Model {rivalry}, so the fractional factor would favour it, and a training sample would take all the "
                f"rows. Give those effects a proper prior of a width that you believe, or accept that bias with "
                f'{self.request.argument}="fractional".'
            ) from None
        return EvidencePlan(
            training,
            reason=f", since {rivalry}, and the fractional one would favour those",
            cautions=self._cautions_on_n_obs(),
        )

    def _ordinary_as_asked(self) -> EvidencePlan:
        """The ordinary factor."""
        scored = self.scoring.models if self.scoring else {}
        compute = self.compute.reseeded(EVIDENCE_STREAM)
        method = plan_ordinary(self.candidates, self.fits, self.protocol, compute, scored)
        return EvidencePlan(method, reason=", under the priors as they are written")

    def _fractional_as_asked(self) -> EvidencePlan:
        """The fractional factor, even where it is unfair or some latents cannot be integrated out."""
        notes = []
        try:
            try:
                method = self._fractional()
            except LatentsLeft as error:  # Some model has latents that cannot be integrated out.
                method = self._fractional(keeps_latents=True)
                notes.append(f"{error} So the likelihood given the latents is tempered, in every model.")
        except NoFraction as error:
            raise ScoreError(f'{error} Use {self.request.argument}="auto".') from None
        return EvidencePlan(method, reason=", as asked", cautions=self._cautions_on_unfairness(), notes=notes)

    def _training_as_asked(self) -> EvidencePlan:
        """The partial or intrinsic factor, or the fractional one if a minimal training sample would take every row."""
        is_size_given = self.protocol.request.start is not None  # The user's start= is the size of a training sample.
        try:
            if not is_size_given:
                require_spare_rows(self.candidates)
            training = self._training(self.candidates)
        except NoStart:
            if is_size_given:
                raise
            fractional = self._fractional_as_asked()
            note = "A training sample would take all the rows, so this is the fractional factor."
            reason = ", since a training sample would take all the rows"
            return replace(fractional, reason=reason, notes=[note, *fractional.notes])
        series = self.protocol.series  # A time series may forbid shuffling, and then has one training sample.
        if self.request.kind == "intrinsic" and series and not training.protocol.shuffled:
            note = f"The only training sample is the first rows, since {series.reason}."
            return EvidencePlan(training, reason=f", since {series.reason}", notes=[note])
        return EvidencePlan(training, reason=", from training samples as asked")

    def _fractional(self, *, keeps_latents: bool = False) -> FractionalPlan:
        """The models prepared for the fractional factor. It raises `NoFraction` if that factor does not exist.

        The latents are integrated out of the likelihood before it is tempered, unless `keeps_latents` is set.
        """
        models = temper(
            self.candidates,
            self.protocol,
            self.compute.backend,
            self.workers,
            scored=self.scoring.models if self.scoring else {},
            keeps_latents=keeps_latents,
        )
        return plan_fractional(
            models,
            self.request,
            self.compute.reseeded(EVIDENCE_STREAM),
            self.workers,
            has_rival_modes=self.scoring.has_rival_modes if self.scoring else {},
        )

    def _training(self, candidates: Candidates) -> Scoring:
        """The models compiled for a log score, with their training samples chosen."""
        compute = self.compute.reseeded(EVIDENCE_STREAM)
        return plan_training(candidates, self.reading, self.protocol, compute, self.workers)

    def _cautions_on_n_obs(self) -> list[str]:
        """A warning if the user gave n_obs=, which training samples ignore."""
        if self.request.n_obs is None:
            return []
        return ["n_obs= has no effect, since the Bayes factors are from training samples. Drop it."]

    def _cautions_on_unfairness(self) -> list[str]:
        """A warning if the fractional factor favours one model's fixed effects over another's random ones."""
        unfair_pairs = rivalries(self.candidates)
        if not unfair_pairs:
            return []
        rivalry = unfair_pairs[0]
        return [
            f"Model {rivalry}, and the fractional factor favours it by about half a unit of log evidence for each "
            f'effect. Use {self.request.argument}="auto", with a proper prior on those effects if each row has its own.'
        ]
