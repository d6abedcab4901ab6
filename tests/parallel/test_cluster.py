import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("distributed", reason="the cluster extra is not installed")

from distributed import Client
from scipy.sparse import csr_array

import svmflow
from benchmarks.cases import make_sparse
from benchmarks.kkt import compute_kkt_gap
from benchmarks.local_cluster import start_local_cluster
from svmflow import SVC, SVR
from svmflow.errors import InputError
from svmflow.kernels import sharded
from svmflow.parallel import dask_client, dask_cluster
from svmflow.parallel import dask_client as client_module
from svmflow.parallel.threads import raise_if_cancelled
from svmflow.parallel.workers import open_workers
from svmflow.solver import decomposition
from svmflow.svm import model as svm_model
from svmflow.svm.predictors import Classifier
from tests.problems import (
    ESTIMATORS,
    fit_with_kernel,
    make_mixed_features,
    make_noisy_classes,
    make_targets,
)
from tests.projects import ROOT


@pytest.fixture(scope="module")
def cluster():
    with start_local_cluster(2) as running:
        yield running


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(client_module, "TIMEOUT_SECONDS", 2)


@pytest.fixture
def force_sharding(monkeypatch):
    """Lower the size thresholds for sharded products and nested working sets."""
    monkeypatch.setattr(decomposition, "_MIN_NESTED_VARIABLES", 10_000)
    monkeypatch.setattr(sharded, "MIN_REMOTE_WORK", 1e7)


def count_executed_tasks(cluster):
    with Client(cluster.address, set_as_default=False) as client:
        counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
    return np.array([counts[worker] for worker in sorted(counts)])


def kill_during_fit(monkeypatch, processes, signal_number=signal.SIGKILL):
    """Send `signal_number` to `processes` at the start of the third round."""
    call_each, rounds = dask_cluster.Tasks.call_remote_functions, []

    def kill_and_call(*arguments):
        rounds.append(None)
        if len(rounds) == 3:
            for process in processes:
                process.send_signal(signal_number)
        return call_each(*arguments)

    monkeypatch.setattr(dask_cluster.Tasks, "call_remote_functions", kill_and_call)
    return rounds


def test_sharded_fit_is_bit_identical_to_local(cluster, force_sharding):
    X, y = make_noisy_classes(12_000)
    before = count_executed_tasks(cluster)
    model = SVC(gamma=0.3, scheduler=cluster.address).fit(X, y)
    assert (count_executed_tasks(cluster) - before > 3).all()
    assert (model.dual_coef_ == SVC(gamma=0.3).fit(X, y).dual_coef_).all()
    assert compute_kkt_gap(model, X, y, 0.3) <= 1e-3


@pytest.mark.parametrize("class_name", ESTIMATORS)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_every_estimator_shards_products(cluster, force_sharding, class_name, is_sparse):
    X = make_sparse(3000, 5000, 8)[0] if is_sparse else make_noisy_classes(3000)[0]
    y, before = make_targets(class_name, X), count_executed_tasks(cluster)
    remote, local = (
        getattr(svmflow, class_name)(gamma=0.5, scheduler=address).fit(X, y)
        for address in (cluster.address, None)
    )
    assert (count_executed_tasks(cluster) > before).all()
    assert abs(remote.dual_coef_ - local.dual_coef_).max() == 0


@pytest.mark.parametrize("class_name", ["SVC", "SVR"])
def test_squared_loss_shards_products(cluster, force_sharding, class_name):
    X = make_noisy_classes(3000)[0]
    y, before = make_targets(class_name, X), count_executed_tasks(cluster)
    model = getattr(svmflow, class_name)(gamma=0.5, loss="squared_hinge")
    local = model.fit(X, y).dual_coef_
    remote = model.set_params(scheduler=cluster.address).fit(X, y).dual_coef_
    assert (count_executed_tasks(cluster) > before).all()
    assert (remote == local).all()


def test_sum_of_kernels_shards_its_nonlinear_term(cluster, force_sharding):
    X, kernel = make_mixed_features(4500, sparse_count=60)
    y, before = make_targets("SVC", X), count_executed_tasks(cluster)
    remote, local = (
        fit_with_kernel(SVC(scheduler=address), kernel, csr_array(X), y)
        for address in (cluster.address, None)
    )
    assert (count_executed_tasks(cluster) > before).all()
    assert abs(remote.dual_coef_ - local.dual_coef_).max() == 0


def test_task_error_propagates_unchanged(cluster):
    def raise_error(*arguments):
        raise FileNotFoundError("raised in task")

    with open_workers(cluster.address, lambda fraction: None) as workers:
        with pytest.raises(FileNotFoundError, match="raised in task"):
            workers.map(raise_error, 0, range(4), entry_count=10**6)
        with pytest.raises(FileNotFoundError, match="raised in task"):
            workers.tasks.call_remote_functions([workers.tasks.submit(lambda: raise_error)])


def test_python_version_mismatch_raises(cluster, monkeypatch):
    monkeypatch.setattr(dask_client.platform, "python_version", lambda: "3.99.1")
    with pytest.raises(InputError, match=r"scheduler runs Python 3\.\d+, but this is Python 3\.99"):
        SVC(scheduler=cluster.address).fit(*make_noisy_classes())


def test_small_fit_runs_locally(cluster):
    before = count_executed_tasks(cluster)
    SVC(scheduler=cluster.address).fit(*make_noisy_classes(1000))
    assert (count_executed_tasks(cluster) == before).all()


def test_class_pairs_become_tasks(cluster):
    X, y = make_noisy_classes(3000, classes=7)
    before = count_executed_tasks(cluster)
    model = SVC(scheduler=cluster.address).fit(X, y)
    assert (count_executed_tasks(cluster) - before).sum() >= 3  # Small pairs are batched.
    assert (model.dual_coef_ == SVC().fit(X, y).dual_coef_).all()


def test_large_prediction_runs_as_tasks(cluster, monkeypatch):
    monkeypatch.setattr(svm_model, "_MAX_BATCH_VALUES", 2000)
    X, y = make_noisy_classes(4000, classes=3)
    classifier = Classifier(SVC().fit(X[:500], y[:500])._model)
    before = count_executed_tasks(cluster)
    with open_workers(cluster.address, lambda fraction: None) as workers:
        predicted, _, decisions = classifier.predict_for_validation(X, y, workers)
    assert (count_executed_tasks(cluster) - before).sum() >= 8
    assert (predicted == classifier.predict_labels(X)).all()
    assert (decisions == classifier.predict_for_validation(X, y)[2]).all()


def test_dvc_repro_on_a_cluster_gives_the_local_results(cluster, trained_project):
    expected, before = trained_project.read_outputs(), count_executed_tasks(cluster)
    stages = ("tune", "cross_validate", "solve")
    trained_project.run(
        "dvc", "repro", "--force", "--single-item", *stages, DASK_SCHEDULER_ADDRESS=cluster.address
    )
    assert (count_executed_tasks(cluster) - before > 1).all()
    assert trained_project.read_outputs() == expected


def test_killed_worker_does_not_change_result(monkeypatch, force_sharding):
    """Sparse regression. The frozen worker test covers dense classification."""
    X = make_sparse(3000, 5000, 8)[0]
    y = make_targets("SVR", X)
    with start_local_cluster(2) as disposable_cluster:
        rounds = kill_during_fit(monkeypatch, disposable_cluster.processes[1:2])
        model = SVR(gamma=0.5, scheduler=disposable_cluster.address).fit(X, y)
    assert len(rounds) > 3
    assert abs(model.dual_coef_ - SVR(gamma=0.5).fit(X, y).dual_coef_).max() == 0


def test_search_survives_a_killed_worker(trained_project, monkeypatch):
    expected, gather = trained_project.read_outputs(), dask_cluster.Tasks.gather
    with start_local_cluster(2) as disposable_cluster:

        def kill_after_first_task(self, futures, *arguments):
            gather(self, futures[:1], *arguments)
            disposable_cluster.processes[1].kill()
            return gather(self, futures, *arguments)

        monkeypatch.setattr(dask_cluster.Tasks, "gather", kill_after_first_task)
        monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", disposable_cluster.address)
        trained_project.call("tune")
        assert len(count_executed_tasks(disposable_cluster)) == 1
    assert trained_project.read_outputs() == expected


def test_frozen_worker_is_logged_and_does_not_change_result(
    monkeypatch, short_timeout, force_sharding, caplog
):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL", "6s")
    X, y = make_noisy_classes(12_000)
    with start_local_cluster(2) as disposable_cluster:
        kill_during_fit(monkeypatch, disposable_cluster.processes[1:2], signal.SIGSTOP)
        model = SVC(gamma=0.3, scheduler=disposable_cluster.address).fit(X, y)
    assert "is unresponsive" in caplog.text
    assert (model.dual_coef_ == SVC(gamma=0.3).fit(X, y).dual_coef_).all()


def test_interrupt_cancels_running_tasks(cluster):
    def loop_forever(shared, item, workers):
        while True:
            raise_if_cancelled()
            time.sleep(0.01)

    def interrupt(fraction):
        if count_running_tasks() == 2:
            raise KeyboardInterrupt

    with Client(cluster.address, set_as_default=False) as client:

        def count_running_tasks():
            return sum(client.run(lambda dask_worker: dask_worker.state.executing_count).values())

        with pytest.raises(KeyboardInterrupt), open_workers(cluster.address, interrupt) as workers:
            workers.map(loop_forever, 0, range(4), entry_count=10**6)
        deadline = time.monotonic() + 30
        while count_running_tasks():
            assert time.monotonic() < deadline


@pytest.mark.parametrize(
    ("process_index", "signal_number", "message"),
    [
        (0, signal.SIGKILL, "lost the Dask scheduler"),
        (0, signal.SIGSTOP, "lost the Dask scheduler"),
        (1, signal.SIGKILL, "has no workers"),
    ],
)
def test_cluster_loss_raises_input_error(
    monkeypatch, short_timeout, force_sharding, process_index, signal_number, message
):
    with start_local_cluster(1) as disposable_cluster:
        kill_during_fit(monkeypatch, [disposable_cluster.processes[process_index]], signal_number)
        with pytest.raises(InputError, match=message):
            SVC(scheduler=disposable_cluster.address).fit(*make_noisy_classes(12_000))


def test_scheduler_loss_in_stage_prints_one_error(trained_project):
    trained_project.set({"tune.C": list(range(100, 200))})  # Long enough to interrupt.
    with start_local_cluster(1) as disposable_cluster, ThreadPoolExecutor() as pool:
        command = sys.executable, "-m", "stages.tune"
        run = pool.submit(
            trained_project.run,
            *command,
            check=False,
            DASK_SCHEDULER_ADDRESS=disposable_cluster.address,
        )
        while not (count_executed_tasks(disposable_cluster).sum() > 1 or run.done()):
            time.sleep(0.05)
        disposable_cluster.processes[0].kill()
    lines = [line for line in run.result().stderr.splitlines() if not line.startswith("tune: ")]
    assert len(lines) == 1 and lines[0].startswith("error: lost the Dask scheduler")


def test_address_is_normalized(cluster):
    unnormalized_address = f" {cluster.address.removeprefix('tcp://')}/ "
    with open_workers(unnormalized_address, lambda fraction: None) as workers:
        assert workers.map(lambda shared, item, _: shared * item, 2, [1, 2], entry_count=10**6) == [
            2,
            4,
        ]


@pytest.mark.parametrize("address", ["127.0.0.1", "http://127.0.0.1:1/status"])
def test_malformed_address_error_shows_example(address):
    with pytest.raises(InputError, match=r"such as tcp://127\.0\.0\.1:8786"):
        SVC(scheduler=address).fit(*make_noisy_classes())


@pytest.mark.parametrize("is_listening", [False, True])
def test_unreachable_scheduler_raises(short_timeout, is_listening):
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        if is_listening:  # As the dashboard's port does.
            unresponsive_socket.listen()
        address = f"tcp://127.0.0.1:{unresponsive_socket.getsockname()[1]}"
        with pytest.raises(InputError, match=f"no Dask scheduler answers at {address}"):
            SVC(scheduler=address).fit(*make_noisy_classes())


def test_no_workers_and_version_mismatch_raise(short_timeout, tmp_path):
    shutil.copytree(ROOT / "svmflow", tmp_path / "svmflow")
    with (tmp_path / "svmflow/parallel/workers.py").open("a") as file:
        file.write("# An edit.\n")
    with start_local_cluster(0) as empty_cluster:
        with pytest.raises(InputError, match="has no workers"):
            SVC(scheduler=empty_cluster.address).fit(*make_noisy_classes())
        empty_cluster.add_worker(tmp_path)
        with pytest.raises(InputError, match="svmflow version on the Dask worker"):
            SVC(scheduler=empty_cluster.address).fit(*make_noisy_classes())


def test_missing_cluster_extra_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match="`cluster` extra"):
        SVC(scheduler="never used").fit(*make_noisy_classes())
