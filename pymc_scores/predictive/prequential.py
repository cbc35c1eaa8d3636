"""The prequential score of several models, on one start and the same orders."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from pymc_scores.errors import Announcer, ScoreError, for_each
from pymc_scores.graph.series import initial_rows
from pymc_scores.predictive.chain import Chain, Course, Job
from pymc_scores.predictive.information import has_information
from pymc_scores.predictive.options import Options
from pymc_scores.predictive.outcomes import agree
from pymc_scores.predictive.prepared import PreparedModel
from pymc_scores.predictive.problem import Plan, PrequentialProblem
from pymc_scores.predictive.runs import Run
from pymc_scores.predictive.training import TrainingSample, find_training_sample
from pymc_scores.predictive.workers import Task
from pymc_scores.results.cautions import before_scoring
from pymc_scores.results.pairing import incomparable
from pymc_scores.results.timeline import SPARE_STEPS, checked_start, default_start, sorted_warnings
from pymc_scores.results.weights import is_auto, weights_by_row
from pymc_scores.validation import generator

CHAINS = 8

type Problems = dict[Hashable, PrequentialProblem]


def problems_of(prepared: dict[Hashable, PreparedModel], options: Options) -> Problems:
    scored = agree(prepared, options.rule, options.transform, options.support)
    auto, outcomes = is_auto(options.weights), next(iter(scored.values())).outcomes
    if auto and (others := [o.rule.name for o in outcomes if not (has_information(o.rule) or o.is_unit_free)]):
        raise ScoreError(
            f'weights="auto" is not defined for the {others[0]} rule here. Use rule="auto", or weights=None.'
        )
    problems = for_each(scored, lambda _, model: PrequentialProblem(model, options.groups, options.backend, auto))
    if options.weights is not None and not auto:
        weights_by_row(options.weights, next(iter(problems.values())).timeline)
    return problems


@dataclass(frozen=True, eq=False)
class Arrangement:
    """The orders and the start that all models share."""

    problems: Problems
    samples: list[TrainingSample]  # one for each order
    shuffled: bool
    as_held: bool  # whether the order is the rows' own, and nothing says that it is meant
    seeds: list[np.random.SeedSequence]  # one for each model

    @property
    def start(self) -> int:
        return self.samples[0].start

    @property
    def n_scored(self) -> int:
        return next(iter(self.problems.values())).timeline.n_steps - self.start

    @property
    def is_sorted(self) -> bool:
        models = [p.prepared for p in self.problems.values()]
        return self.as_held and not any(m.series for m in models) and any(m.is_sorted_by_predictor for m in models)

    def cautions(self, models: int) -> list[str]:
        return before_scoring(models, self.n_scored, self.is_sorted)


def arrange(problems: Problems, options: Options, spare: int = SPARE_STEPS, as_written: bool = True) -> Arrangement:
    """The default start is `spare` steps longer than the largest model has parameters, `as_written` or as sampled."""
    entropy = generator(options.random_seed).integers(2**63, size=2).tolist()
    for_orders, *for_models = np.random.SeedSequence(entropy).spawn(1 + len(problems))
    in_time_order = _require_compatible(problems, options)
    orders = _orders(problems, options, np.random.default_rng(for_orders))
    shuffled = bool(options.shuffles) or np.asarray(options.order).ndim == 2
    may_reorder = not in_time_order and options.order is None and (options.start is None or shuffled)
    start, samples = _first_start(problems, options.start, spare, as_written), list[TrainingSample]()
    while len(samples) < len(orders):
        order, earlier = orders[len(samples)], samples[0] if samples else None
        sample = find_training_sample(problems, order, start, may_reorder, spare * (options.start is None), earlier)
        # All orders share one start, so those before a longer one are done again.
        samples, start = [*samples, sample] if sample.start == start or not samples else [], sample.start
    return Arrangement(
        problems, samples, shuffled, not (shuffled or in_time_order) and options.order is None, for_models
    )


def run_chains(
    arrangement: Arrangement, options: Options, announce: Announcer, orders_as_chains: bool = False
) -> dict[Hashable, Run]:
    """With `orders_as_chains`, the orders share the particles of the usual chains, and their spread is the mcse."""
    problems, samples, start = arrangement.problems, arrangement.samples, arrangement.start
    shared = orders_as_chains and len(samples) > 1
    count = options.chains or (-(-CHAINS // len(samples)) if shared else CHAINS)
    plans = for_each(problems, lambda name, problem: problem.plan(samples[0].guesses[name][0][0]))
    doubts = {
        name: _doubts(problems[name], plans[name], arrangement, options, len(samples) if shared else count)
        for name in problems
    }
    for name, texts in doubts.items():
        announce(texts, name)

    jobs, courses, tasks = {}, {}, list[Task[Chain]]()
    for (name, problem), seed in zip(problems.items(), arrangement.seeds):
        jobs[name] = problem.job(
            name, plans[name], options.particles, min(4, len(samples) * count // CHAINS) if shared else 1
        )
        *for_orders, for_modes = seed.spawn(len(samples) + 1)
        own = [problem.course(sample.order, start, sample.guesses[name]) for sample in samples]
        courses[name] = with_modes(jobs[name], own, for_modes, options)
        tasks += [
            (jobs[name], (c, child)) for c, parent in zip(courses[name], for_orders) for child in parent.spawn(count)
        ]
    chains, orders = iter(options.run(tasks)), np.array([sample.order for sample in samples])
    return {
        name: Run(
            problem, plans[name], jobs[name], courses[name], [[next(chains) for _ in range(count)] for _ in samples],
            orders, start, arrangement.shuffled, "orders" if shared else "own", doubts[name],
        )
        for name, problem in problems.items()
    }  # fmt: skip


def with_modes(job: Job, courses: list[Course], seed: np.random.SeedSequence, options: Options) -> list[Course]:
    """The courses, with what each needs if the first finds several modes."""
    if not job.has_rival_modes(courses[0], seed):
        return courses
    covering = job.covering_modes
    return replace(options, progressbar=options.progressbar and len(courses) > 1).run(
        [(covering, (c, seed)) for c in courses]
    )


def _doubts(
    problem: PrequentialProblem, plan: Plan, arrangement: Arrangement, options: Options, replicates: int
) -> list[str]:
    """The warnings that are known before sampling."""
    texts = problem.model.warnings + problem.model.unit_warnings * (options.weights is None) + plan.warnings
    for o in problem.outcomes:
        texts += sorted_warnings(o.observed.name, o.z) if arrangement.as_held and o.z.ndim == 1 else []
    if arrangement.n_scored < 3 and options.start is None:
        texts.append(
            f"The default start leaves only {arrangement.n_scored} of the steps to score. A step is one index of the "
            "data's leading axis, or one group: put the longest axis first, or choose start= yourself."
        )
    if replicates < CHAINS:
        texts.append(f"An mcse from {replicates} chains or orders is itself uncertain. Use at least {CHAINS}.")
    return texts


def _require_compatible(problems: Problems, options: Options) -> bool:
    """Refuse what would break the order of a series. Returns whether there is one."""
    first, reference = next(iter(problems.items()))
    in_time_order = False
    for name, s in problems.items():
        timeline = s.timeline
        if not all(np.array_equal(getattr(timeline, a), getattr(reference.timeline, a)) for a in ("present", "labels")):
            raise incomparable(
                first,
                name,
                "their rows make different steps. Give both the same dims, shapes, missing rows and groups.",
            )
        for term in (term for term in s.prepared.graph.terms if term.observed.in_time_order):
            in_time_order = True
            orders = timeline.natural[None] if options.order is None else timeline.given(options.order)
            if options.shuffles or (orders != timeline.natural).any():
                raise ScoreError(
                    f"'{term.observed.name}' is a time series: each row is predicted from those before it, so they "
                    "cannot be reordered. Leave out order= and shuffles=."
                )
        for term in (term for term in s.prepared.graph.terms if term.is_series and timeline.grouped):
            interleaved = (timeline.arranged(timeline.natural) != timeline.natural).any()
            if not s.by_rows or (interleaved and term.observed.in_time_order):
                raise ScoreError(
                    f"The rows of '{term.observed.name}' depend on each other, so they are predicted one at a time. "
                    'Leave out groups=, or use consecutive groups with rule="log".'
                )
    return in_time_order


def _orders(problems: Problems, options: Options, rng: np.random.Generator) -> np.ndarray:
    timeline = next(iter(problems.values())).timeline
    if options.order is not None:
        return timeline.given(options.order)
    if options.shuffles:
        return np.array([timeline.shuffled(rng) for _ in range(options.shuffles)])
    return timeline.arranged(timeline.natural)[None]


def _first_start(problems: Problems, given: int | None, spare: int, as_written: bool) -> int:
    models, steps = [p.prepared for p in problems.values()], next(iter(problems.values())).timeline.n_steps
    least, name = max((initial_rows(o), o.name) for model in models for o in model.as_written.observed)
    if given is not None and given < least:
        raise ScoreError(f"The first {least} values of '{name}' have no predictive density. Use start={least} or more.")
    default = max(
        default_start(
            max(model.n_parameters if as_written else model.graph.vector.size for model in models), steps, spare
        ),
        least,
    )
    return checked_start(default if given is None else given, steps)
