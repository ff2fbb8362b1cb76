"""A real Dask scheduler and two worker processes, on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client
from test_large import CLASSES, MIXTURE, NETWORK, REGRESSION, file, frame, numbers, opened  # noqa: F401

import pgmlang

pytestmark = pytest.mark.usefixtures("file")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")

    def start(*arguments):
        local = [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            "address.json",
        ]
        return subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *local], cwd=folder, stderr=subprocess.DEVNULL
        )

    processes = [
        start("scheduler", "--port", "0"),
        *(start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)),
    ]
    try:
        with Client(scheduler_file=folder / "address.json", set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    "program",
    [
        f"{MIXTURE}; [fit(d), P(component), loglik(d), predict(d, component)[19000]]",
        "var b1, b2, b3, b4 : bit; [bootstrap(d, 4) using hill_climb, crossval(d, folds = 3, target = b1) using hill_climb]",
        f"{REGRESSION}; [fit(d).loglik, summary(), predict(d, b1)[19000], crossval(d, folds = 2), summary(P(b1 = 1 | u = 1000, v = 1001))]",
        "var c1, c2, c3 from d; use latent_class([c1, c2, c3], 2); fit(d).loglik",
    ],
)
def test_a_cluster_gives_the_answers_of_one_process(cluster, program):
    with opened(cluster=cluster[0].scheduler.address) as session:
        assert numbers(session.run(program).value) == pytest.approx(numbers(opened().run(program).value), rel=1e-7)


def test_a_bad_cell_comes_back_from_its_worker(cluster):
    Path("d.csv").write_text("A\n" + "lo\n" * 90_000 + "huge\n")
    with (
        opened(cluster=cluster[0].scheduler.address) as session,
        pytest.raises(pgmlang.Error, match="row 90002, column A"),
    ):
        session.run("var A : {lo, hi}; fit(d)")


def test_chunks_stay_on_their_workers_between_iterations(cluster):
    def count(text):
        if text.startswith("fitting"):
            moved.append(cluster[0].run(lambda dask_worker: dask_worker.state.transfer_incoming_count_total))

    moved = []
    with opened(cluster=cluster[0].scheduler.address, on_progress=count) as session:
        session.run(f"{NETWORK}; fit(d) using em(iterations = 12, tolerance = 0)")
    # Dask may drop a spare copy of the compiled program now and then, and fetch it again.
    assert len(moved) >= 12 and sum(moved[-1].values()) - sum(moved[1].values()) < 6


def test_em_survives_the_death_of_a_worker(cluster):
    (client, workers), program = (
        cluster,
        f"{NETWORK}; [fit(d) using em(iterations = 12, tolerance = 0), marginals(all)]",
    )

    def kill_one(text):
        if "iteration 5 " in text:
            assert all(client.has_what().values())
            workers[0].kill()

    with opened(cluster=client.scheduler.address, on_progress=kill_one) as session:
        found = session.run(program).value
    assert workers[0].poll() is not None
    assert numbers(found) == pytest.approx(numbers(opened().run(program).value), rel=1e-9)


def test_a_local_cluster_from_the_command_line():
    Path("m.pgm").write_text(program := f'let d = read("d.csv"); {NETWORK}; fit(d).loglik')
    command = [sys.executable, "-m", "pgmlang", "run", "m.pgm", "--cluster", "local", "--threads", "2", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["value"] == pytest.approx(pgmlang.Session().run(program).value, rel=1e-9)
    assert "Traceback" not in done.stderr
