"""Bundles and guards hold whichever gateway a request reaches."""

import pytest

from tests.support import ADMIN_TOKEN, Caller, Deployment, error_code
from tests.support.curating import bundle, guest


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    """Two gateways, with which each caller takes turns."""
    with Deployment(tmp_path_factory.mktemp("workers")) as own:
        own.nats()
        own.invoker()
        own.gateway(wait=False)
        own.gateway(wait=False)
        own.wait_for_invokers()
        yield own


def test_the_rate_is_counted_across_gateways(yard):
    caller = guest(yard, bundle(yard, (yard.register(), "echo", "echo")), {"calls_per_minute": 3})

    assert [error_code(caller.call("echo")) for _ in range(5)] == [None] * 3 + ["rate_limited"] * 2


def test_the_breaker_is_one_for_all_gateways(yard):
    caller = yard.caller(yard.register())

    assert [error_code(caller.call("die")) for _ in range(7)] == ["outcome_unknown"] * 5 + ["circuit_open"] * 2


def test_an_edit_at_one_gateway_is_announced_at_another(yard, era):
    client, (here, there) = yard.register(), yard.urls
    name = bundle(yard, (client, "echo"))
    listener = Caller([f"{there}/mcp-custom/{name}"], yard.mint(bundles=[name])["key"], era=era)

    with listener.listen() as stream:
        Caller([f"{here}/mcp"], ADMIN_TOKEN).data("sys_set_bundle", name=name, tools=[])
        assert listener.tools() == {}
        stream.wait_for("notifications/tools/list_changed")
