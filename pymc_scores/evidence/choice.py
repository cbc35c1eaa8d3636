"""Which kind of Bayes factor the models get, and why."""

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

# The chains of the Bayes factor draw their random numbers apart from those of the score.
EVIDENCE_STREAM = 0


class NoEvidence(ScoreError):
    """The models have no fair Bayes factor of any kind, though they may have scores."""


@dataclass(frozen=True, eq=False)
class EvidencePlan:
    method: FractionalPlan | OrdinaryPlan | Scoring  # training samples are log scores
    reason: str = ""  # a clause that says why this kind was chosen
    cautions: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def kind(self) -> str:
        if isinstance(self.method, FractionalPlan):
            return "fractional"
        if isinstance(self.method, OrdinaryPlan):
            return "ordinary"
        return "intrinsic" if len(self.method.start.orders) > 1 else "partial"

    @property
    def warnings(self) -> dict[Hashable, list[str]]:
        return self.method.warnings


def model_evidence(plan: EvidencePlan | None, workers: Workers) -> Evidence | None:
    """Each model's log evidence, of the kind that was planned."""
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
    """Plans the Bayes factors of models that have agreed on a protocol. Their `scoring`, if any, saves it work."""

    candidates: Candidates
    reading: Reading
    protocol: Protocol
    request: EvidenceRequest
    compute: Compute
    workers: Workers
    scoring: Scoring | None
    fits: Mapping[Hashable, xr.DataTree | None]

    def plan(self) -> EvidencePlan:
        if self.request.kind == "auto":
            return self._automatic()
        if self.request.kind == "fractional":
            return self._fractional_as_asked()
        if self.request.kind == "ordinary":
            scored = self.scoring.models if self.scoring else {}
            compute = self.compute.reseeded(EVIDENCE_STREAM)
            method = plan_ordinary(self.candidates, self.fits, self.protocol, compute, scored)
            return EvidencePlan(method, reason=", under the priors as they are written")
        return self._training_as_asked()

    def _automatic(self) -> EvidencePlan:
        """The fractional factor, unless it would be unfair to a hierarchy or does not exist."""
        found = rivalries(self.candidates)
        if found:
            return self._hierarchy_against_fixed_effects(found[0])
        try:
            return EvidencePlan(self._fractional())
        except NoFraction as error:
            obstacle = str(error)
        try:
            training = self._training(self.candidates)
        except ScoreError as error:
            raise NoEvidence(f"{obstacle} Training samples cannot be had either. {error}") from None
        return EvidencePlan(
            training,
            reason=", since there is no fractional one: see the notes",
            cautions=self._unused_n_obs(),
            notes=[f"{obstacle} So the Bayes factors are from training samples."],
        )

    def _hierarchy_against_fixed_effects(self, rivalry: Rivalry) -> EvidencePlan:
        # A training sample needs a row from every group, so it is drawn from the rows even if groups are the steps.
        by_rows = {
            name: replace(own, groups=None) if own.groups is not None else own for name, own in self.candidates.items()
        }
        try:
            require_spare_rows(by_rows)
            training = self._training(by_rows)
        except NoStart:
            raise NoEvidence(
                f"Model {rivalry}, so the fractional factor would favour it, and a training sample would take all the "
                f"rows. Give those effects a proper prior of a width that you believe, or accept that bias with "
                f'{self.request.argument}="fractional".'
            ) from None
        return EvidencePlan(
            training,
            reason=f", since {rivalry}, and the fractional one would favour those",
            cautions=self._unused_n_obs(),
        )

    def _fractional_as_asked(self) -> EvidencePlan:
        notes = []
        try:
            try:
                method = self._fractional()
            except LatentsLeft as error:
                method = self._fractional(keeps_latents=True)
                notes.append(f"{error} So the likelihood given the latents is tempered, in every model.")
        except NoFraction as error:
            raise ScoreError(f'{error} Use {self.request.argument}="auto".') from None
        return EvidencePlan(method, reason=", as asked", cautions=self._unfairness(), notes=notes)

    def _training_as_asked(self) -> EvidencePlan:
        is_size_given = self.protocol.request.start is not None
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
        series = self.protocol.series
        if self.request.kind == "intrinsic" and series and not training.protocol.shuffled:
            note = f"The only training sample is the first rows, since {series.reason}."
            return EvidencePlan(training, reason=f", since {series.reason}", notes=[note])
        return EvidencePlan(training, reason=", from training samples as asked")

    def _fractional(self, keeps_latents: bool = False) -> FractionalPlan:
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
        compute = self.compute.reseeded(EVIDENCE_STREAM)
        return plan_training(candidates, self.reading, self.protocol, compute, self.workers)

    def _unused_n_obs(self) -> list[str]:
        if self.request.n_obs is None:
            return []
        return ["n_obs= has no effect, since the Bayes factors are from training samples. Drop it."]

    def _unfairness(self) -> list[str]:
        return [
            f"Model {rivalry}, and the fractional factor favours it by about half a unit of log evidence for each "
            f'effect. Use {self.request.argument}="auto", with a proper prior on those effects if each row has its own.'
            for rivalry in rivalries(self.candidates)[:1]
        ]
