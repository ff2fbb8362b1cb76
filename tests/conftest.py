import signal

import pytest
from hypothesis import HealthCheck, settings

import pgmlang
from pgmlang.engines.rows import bundles, engine, series
from pgmlang.engines.rows.stage import Stage
from pgmlang.execution import jit

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored


def pytest_addoption(parser):
    parser.addoption(
        "--update-messages",
        action="store_true",
        help="store the present outputs in tests/elaborate/errors and the manual",
    )


@pytest.fixture(params=["plain", "compiled"])
def either_way(request, monkeypatch):
    """Run the test with the kernels as plain Python, and again compiled."""
    most = float("inf") if request.param == "plain" else -1
    monkeypatch.setattr(jit, "allowance", jit.Allowance(most, most))


@pytest.fixture
def value():
    """The value of a program's last result."""
    return lambda text: pgmlang.Session().run(text).value


@pytest.fixture
def refusal():
    """The report of a program that must fail."""

    def run(text, **options):
        with pytest.raises(pgmlang.Error) as caught:
            pgmlang.Session(**options).run(text)
        return str(caught.value)

    return run


@pytest.fixture(params=["lanes", "logs", "grounded"])
def every_row_engine(request, monkeypatch):
    """Run the test on lanes, on their logarithms, and with the rows written out; in chunks of a few steps."""
    monkeypatch.setattr(series, "_FEWEST_STEPS", 3)
    monkeypatch.setattr(series, "_CELLS_A_CHUNK", 1)
    monkeypatch.setattr(bundles, "_ROWS_A_CELL", 1)
    if request.param == "logs":
        monkeypatch.setattr(Stage, "floor", float("inf"))
        monkeypatch.setattr(series.Scanner, "run", lambda *given: series._Pass(*given, in_logs=True).run())
    if request.param == "grounded":
        monkeypatch.setattr(engine, "_MOST_LANE_CELLS", -1)
    return request.param


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
