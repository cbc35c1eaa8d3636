"""The pool of one call: where its tasks run, what it reports, and what it leaves behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psutil
import pytensor
import pytest
import threadpoolctl
from rich.progress import TimeRemainingColumn

import pymc_scores as pms
from pymc_scores.workers import pool, progress
from pymc_scores.workers.pool import Workers
from pymc_scores.workers.settings import COMPUTING, WITHOUT_C

pytestmark = pytest.mark.filterwarnings("ignore:.*fork\\(\\)")
forks = pytest.mark.skipif(sys.platform != "linux", reason="this system does not fork")


def where(k):
    time.sleep(0.1)
    return k, os.getpid()


@forks
def test_one_pool_does_all_the_tasks_in_order():
    tasks = [(where, k) for k in range(8)]
    with Workers(2, mp_ctx="fork") as workers:
        numbers, places = zip(*workers.prepare(tasks), *workers.run(tasks), *workers.run(tasks))
    assert numbers == tuple(range(8)) * 3
    assert len(set(places)) == 2 and os.getpid() not in places
    assert not multiprocessing.active_children()


@forks
def test_an_argument_that_cannot_be_sent_is_inherited_or_stays_here():
    def place(lock):
        return os.getpid()

    early, late = ([(place, threading.Lock()) for _ in range(2)] for _ in range(2))
    with Workers(2, mp_ctx="fork") as workers:
        assert os.getpid() not in list(workers.prepare_graphs(early))
        assert list(workers.prepare_graphs(late)) == [os.getpid()] * 2


def test_spawned_workers_are_not_started_for_short_tasks():
    with Workers(2, mp_ctx="spawn") as workers:
        assert [place for _, place in workers.prepare([(where, 0)] * 2)] == [os.getpid()] * 2


@pytest.mark.parametrize("options", [{"cores": 1}, {"cores": 2}, {"cores": 1, "executor": ThreadPoolExecutor(2)}])
def test_a_bug_in_a_task_is_raised_as_itself(options):
    with pytest.raises(ZeroDivisionError), Workers(**options) as workers:
        workers.run([(lambda k: 1 / k, k) for k in (1, 0)])


def test_the_first_error_is_raised_and_no_other_process_is_ended():
    def work(text):
        time.sleep({"first": 0.5, "second": 0, "endless": 600}[text])
        raise pms.ScoreError(text)

    bystander = multiprocessing.Process(target=time.sleep, args=(600,))
    try:
        with pytest.raises(pms.ScoreError, match="first"), Workers(2) as workers:
            workers.run([(where, 0)] * 2)
            bystander.start()
            workers.run([(work, text) for text in ("first", "second", "endless", "endless")])
        assert multiprocessing.active_children() == [bystander]
    finally:
        bystander.kill()
        bystander.join()


def test_a_worker_that_dies_is_a_clear_error_whose_remedy_works():
    here = os.getpid()
    tasks = [(lambda k: k if os.getpid() == here else os._exit(1), k) for k in range(2)]
    with pytest.raises(pms.ScoreError, match="A worker ended.*cores=1"), Workers(2) as workers:
        workers.run(tasks)
    with Workers(1) as workers:
        assert workers.run(tasks) == [0, 1]


LONG_RUN = """
import os, signal, sys, time
from pymc_scores.workers.pool import Workers

def work(_):
    os.write(1, f"working {os.getpid()}\\n".encode())
    time.sleep(600)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Workers(2, mp_ctx=sys.argv[1]) as workers:
            workers.run([(work, 0)] * 4)
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.exhaustive
@forks
@pytest.mark.parametrize("method, sent", [("fork", "SIGINT"), ("fork", "SIGTERM"), ("forkserver", "SIGKILL")])
def test_no_worker_outlives_its_parent(method, sent, tmp_path):
    (tmp_path / "run.py").write_text(LONG_RUN)
    command = [sys.executable, tmp_path / "run.py", method]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as parent:
        workers = [psutil.Process(int(parent.stdout.readline().split()[1])) for _ in range(2)]
        if sent == "SIGINT":
            os.killpg(parent.pid, signal.SIGINT)  # as Ctrl-C does
        else:
            parent.send_signal(getattr(signal, sent))
        # The output ends only once every process that holds the pipe has ended.
        output, _ = parent.communicate(timeout=60)
    assert ("interrupted" in output) == (sent == "SIGINT")
    _, alive = psutil.wait_procs(workers, timeout=1)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_calls_that_overlap_put_the_settings_back():
    def settings():
        blas = [own["num_threads"] for own in threadpoolctl.threadpool_info() if own["user_api"] == "blas"]
        return pytensor.config.traceback__limit, pytensor.config.cxx, blas

    def call(entered, may_leave):
        with COMPUTING, WITHOUT_C:
            entered.set()
            may_leave.wait()

    with threadpoolctl.threadpool_limits(2):
        before = settings()
        events = [(threading.Event(), threading.Event()) for _ in range(2)]
        threads = [threading.Thread(target=call, args=pair) for pair in events]
        for thread, (entered, _) in zip(threads, events):
            thread.start()
            entered.wait()
        found = []
        for thread, (_, may_leave) in zip(threads, events):  # the first to enter is the first to leave
            may_leave.set()
            thread.join()
            found.append(settings())
    assert found[0][:2] == (0, "") and found[0] != before
    assert found[1] == before


def test_a_stage_has_no_thread_for_a_fork_to_break():
    threads = set(threading.enumerate())
    with progress.stage(True, "Compiling"):
        assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("cores", [1, 2])
def test_the_bar_moves_while_the_first_chains_run(cores, monkeypatch):
    shown = []

    def work(_):
        progress.report_progress(0.25)
        time.sleep(1)

    monkeypatch.setattr(pool, "progress_bar", lambda *_: nullcontext(shown.append))
    with Workers(cores, progressbar=True) as workers:
        workers.run([(work, 0)] * 2)
    assert any(0 < done < 1 for done in shown) and shown[-1] == 2


def test_the_bar_has_a_column_for_the_time_left():
    assert any(isinstance(column, TimeRemainingColumn) for column in progress.create_simple_progress().columns)
