import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import ERAS, Deployment, Gate  # noqa: E402 - its assertions explain themselves only if it comes second


@pytest.fixture(scope="session")
def yard(tmp_path_factory):
    """A running `mcpyard up` that every test may add to, and none may stop."""
    with Deployment(tmp_path_factory.mktemp("yard")) as shared:
        shared.up()
        yield shared
    assert "Traceback" not in shared.processes[0].output, f"see {shared.processes[0].log}"


@pytest.fixture
def deployment(tmp_path):
    """A deployment of the test's own, with nothing started."""
    with Deployment(tmp_path) as own:
        yield own


@pytest.fixture(params=ERAS, ids=["legacy", "modern"])
def era(request):
    return request.param


@pytest.fixture(params=ERAS, ids=["to-legacy", "to-modern"])
def upstream(request):
    """The upstream's era, as `era` is the caller's."""
    return request.param


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Shows the end of each process's output beside a failure, since the cause is usually there."""
    report = yield
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            for process in value.processes if isinstance(value, Deployment) else []:
                report.sections.append((" ".join(process.command[1:]), process.output[-3000:]))
    return report
