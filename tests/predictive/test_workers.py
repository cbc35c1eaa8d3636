"""One seed gives one result wherever the chains run, and a lost worker never gives a partial one."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext

import distributed
import psutil
import pytest
import reference as ref
from rich.progress import TimeRemainingColumn

import pymc_scores as pms
from pymc_scores.predictive.chains import workers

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
    with pool, pytest.raises(pms.ScoreError, match="worker failed"):
        score(executor=pool)


def test_ctrl_c_leaves_no_worker_behind():
    script = """if True:
        import multiprocessing, time
        from pymc_scores.predictive.chains.workers import run_all
        def work(_):
            print("working", flush=True)
            time.sleep(600)
        try:
            run_all([(work, 0)] * 4, 2, None, True)
        except KeyboardInterrupt:
            print("interrupted")
    """
    command = [sys.executable, "-c", "import signal; signal.signal(2, signal.default_int_handler)\n" + script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        assert any("working" in line for line in process.stdout)
        children = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert "interrupted" in output and "Scoring" in output  # the progress bar
    assert children and not any(child.is_running() for child in children)


@pytest.mark.parametrize("backend", ["jax", "numba"])
def test_other_backends_give_the_same_answers(backend, here):
    idata, model = ref.regression_draws(X, Y), ref.regression(X, Y)
    scores = [pms.joint_score(idata, model=model, backend=b, progressbar=False).score for b in (None, backend)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-9)
    assert score(backend=backend) == pytest.approx(here, abs=0.3)


@pytest.mark.parametrize("cores", [1, 2])
def test_the_bar_moves_while_the_first_chains_run(cores, monkeypatch):
    shown = []

    def work(_):
        workers.report_progress(0.25)
        time.sleep(1.5)

    monkeypatch.setattr(workers, "progress_bar", lambda *_: nullcontext(shown.append))
    workers.run_all([(work, 0)] * 2, cores, None, True)
    assert any(0 < done < 1 for done in shown) and shown[-1] == 2


def test_the_bar_has_a_column_for_the_time_left():
    assert any(isinstance(column, TimeRemainingColumn) for column in workers.create_simple_progress().columns)
