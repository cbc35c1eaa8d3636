"""One seed gives one result wherever the chains run, and a lost worker never gives a partial one."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import distributed
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import reference as ref

import pymc_scores as pms

X, Y = ref.regression_data(40, 2)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork\\(\\)")


def score(**options):
    return pms.prequential_score(ref.regression(X, Y), **ref.QUIET | {"particles": 128} | options).score


@pytest.fixture(scope="module")
def here():
    return score()


def test_local_processes_and_threads(here):
    assert score(cores=2) == here != score(random_seed=2)
    assert not multiprocessing.active_children()
    with ThreadPoolExecutor(2) as threads:
        assert score(executor=threads) == here


@pytest.mark.exhaustive
def test_a_dask_cluster_even_if_a_worker_dies(here):
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        executor, victims = client.get_executor(), list(client.run(os.getpid).values())[:1]
        assert score(executor=executor) == here

        class Saboteur:
            def submit(self, *call):
                future = executor.submit(*call)
                while victims:
                    os.kill(victims.pop(), signal.SIGKILL)
                return future

        assert score(executor=Saboteur()) == here


def test_a_broken_pool_is_a_clear_error():
    pool = ProcessPoolExecutor(1, initializer=os._exit, initargs=(1,))
    with pool, pytest.raises(pms.ScoreError, match="worker ended"):
        score(executor=pool)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["jax", "numba"])
def test_other_backends_give_the_same_answers(backend, here):
    idata, model = ref.regression_draws(X, Y), ref.regression(X, Y)
    scores = [pms.joint_score(idata, model=model, backend=b, progressbar=False).score for b in (None, backend)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-9)
    assert score(backend=backend) == pytest.approx(here, abs=0.3)


def binomial(effects):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(10), 3)
    y = rng.binomial(20, 1 / (1 + np.exp(rng.normal(size=10)[group])))
    with pm.Model() as model:
        own = pm.HalfNormal("tau") * pm.Normal("z", shape=10)[group] if effects else 0
        pm.Binomial("y", 20, logit_p=pm.Normal("a", 0, 3) + own, observed=y)
    return model


def with_rare_levels(k):
    """The rows that these need make the start grow in some orders."""
    return ref.regression(np.c_[X, np.eye(40)[:, :k] + np.eye(40)[:, k : 2 * k]], Y)


def plain(k):
    return ref.regression(X[:, :k], Y)


@pytest.mark.filterwarnings("ignore::pymc_scores.ScoreWarning")
@pytest.mark.parametrize(
    "build, sizes, options",
    [
        (binomial, (0, 1), {"cores": 3}),
        (with_rare_levels, (1, 3), {"cores": 3}),
        (plain, (1, 2), {"cores": 2, "mp_ctx": "spawn"}),
    ],
)
def test_one_seed_gives_one_verdict_on_any_workers(build, sizes, options):
    alone, shared = (pms.select({k: build(k) for k in sizes}, **ref.QUIET | own) for own in ({"cores": 1}, options))
    pd.testing.assert_frame_equal(alone.table, shared.table, check_exact=True)
    assert str(alone) == str(shared) and not multiprocessing.active_children()


def test_an_unknown_way_to_start_processes_is_refused():
    with pytest.raises(pms.ScoreError, match="mp_ctx='thread'.*spawn"):
        score(mp_ctx="thread")


def test_names_that_equal_only_themselves():
    models = {object(): plain(k) for k in (1, 2)}
    results = pms.score_models(models, shuffles=8, particles=64, **ref.QUIET | {"cores": 3})
    assert list(results) == list(models)
