"""Preparing on several cores changes no number and hides no error."""

import multiprocessing
import os
import threading
import time
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import reference as ref

import pymc_scores as pms
from pymc_scores.predictive.chains import forks
from pymc_scores.predictive.chains.workers import busy_cores, process_context, run_all, stage

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork\\(\\)"),
    pytest.mark.skipif(process_context().get_start_method() != "fork", reason="this system does not fork"),
]


def where(k):
    time.sleep(0.1)
    return k, os.getpid()


def test_the_jobs_are_shared_and_come_back_in_order():
    with forks.forked([partial(where, k) for k in range(12)], 1) as results:
        numbers, places = zip(*results)
    assert numbers == tuple(range(12)) and len(set(places)) == 2 and not multiprocessing.active_children()


@pytest.mark.parametrize("accident", [lambda: os._exit(1), threading.Lock, lambda: 1 / 0])
def test_a_job_that_is_lost_elsewhere_runs_here(accident):
    here, has_begun = os.getpid(), multiprocessing.Event()
    with forks.forked([lambda: 7 if os.getpid() == here else has_begun.set() or accident()], 1) as results:
        assert has_begun.wait(30) and list(results) == [7]


def test_the_first_error_is_raised_and_no_process_is_left():
    def refuse(text):
        raise pms.ScoreError(text)

    with (
        pytest.raises(pms.ScoreError, match="first"),
        forks.forked([partial(refuse, t) for t in ("first", "2")], 1) as results,
    ):
        list(results)
    with pytest.raises(KeyboardInterrupt), forks.forked([partial(time.sleep, 600)], 1):
        raise KeyboardInterrupt
    assert not multiprocessing.active_children()


def test_a_system_that_spawns_does_the_jobs_here(monkeypatch):
    monkeypatch.setattr(forks, "process_context", lambda: multiprocessing.get_context("spawn"))
    with forks.forked([os.getpid] * 2, 1) as results:
        assert list(results) == [os.getpid()] * 2


def test_a_stage_has_no_thread_for_a_fork_to_break():
    threads = set(threading.enumerate())
    with stage(True, "Compiling"):
        assert set(threading.enumerate()) <= threads


def binomial(effects):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(10), 3)
    y = rng.binomial(20, 1 / (1 + np.exp(rng.normal(size=10)[group])))
    with pm.Model() as model:
        own = pm.HalfNormal("tau") * pm.Normal("z", shape=10)[group] if effects else 0
        pm.Binomial("y", 20, logit_p=pm.Normal("a", 0, 3) + own, observed=y)
    return model


def with_rare_levels(k):
    """The rows that these need make the start grow in some orders."""
    X, y = ref.regression_data(40, 2)
    return ref.regression(np.c_[X, np.eye(40)[:, :k] + np.eye(40)[:, k : 2 * k]], y)


@pytest.mark.filterwarnings("ignore::pymc_scores.ScoreWarning")
@pytest.mark.parametrize("build, sizes", [(binomial, (0, 1)), (with_rare_levels, (1, 3))])
def test_one_seed_gives_one_verdict_on_any_number_of_cores(build, sizes):
    one, three = (pms.select({k: build(k) for k in sizes}, **ref.QUIET | {"cores": cores}) for cores in (1, 3))
    pd.testing.assert_frame_equal(one.table, three.table, check_exact=True)
    assert str(one) == str(three) and not multiprocessing.active_children()


def test_the_chains_leave_a_core_to_work_that_has_begun():
    def span(_):
        return time.monotonic(), time.sleep(0.2) or time.monotonic()

    with forks.forked([partial(time.sleep, 600)], 1):
        spans = run_all([(span, 0)] * 3, 2, None, False)
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans)) and busy_cores() == 0


def test_names_that_equal_only_themselves():
    X, y = ref.regression_data(30, 2)
    models = {object(): ref.regression(X[:, :k], y) for k in (1, 2)}
    results = pms.score_models(models, shuffles=4, particles=64, **ref.QUIET | {"cores": 3})
    assert list(results) == list(models)
