import pytest
from hypothesis import HealthCheck, settings

import pgmlang
from pgmlang.infer import jit

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--update-messages", action="store_true", help="store the present outputs in tests/errors and the manual"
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
