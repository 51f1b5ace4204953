"""Gateways and invokers as separate processes on a NATS that they share."""

import signal

import pytest

from tests.support import LEGACY, Deployment, fetch, free_port, is_running, readiness, text_of, until


def start_pair(deployment, **variables):
    invoker, gateway = deployment.invoker(**variables), deployment.gateway(**variables)
    deployment.wait_for_invokers()
    return gateway, invoker


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.nats(3)
        cluster.gateway(wait=False)
        start_pair(cluster)  # waits for both gateways
        yield cluster


def test_a_legacy_session_works_on_every_gateway(cluster):
    caller = cluster.caller(cluster.register(), era=LEGACY)

    assert len(cluster.urls) == 2
    assert len({caller.data("report")["pid"] for _ in cluster.urls}) == 1


def test_a_change_is_in_force_on_every_gateway_when_its_command_returns(cluster):
    client = cluster.register()
    for _ in range(5):
        minted = cluster.mint(clients=[client])
        caller = cluster.connect(f"/mcp/{client}", minted["key"])
        assert [caller.send("tools/list").status for _ in cluster.urls] == [200, 200]

        cluster.sys("revoke_key", id=minted["id"])

        assert [caller.send("tools/list").status for _ in cluster.urls] == [401, 401]


def test_a_worker_waits_for_nats(deployment):
    [node] = deployment.nats().nodes
    node.stop()
    gateway = deployment.gateway(wait=False)
    gateway.wait_until(lambda: "nats" in gateway.output.lower())
    assert not readiness(gateway.url)

    node.start()

    assert gateway.wait_until(lambda: readiness(gateway.url))


def test_a_gateway_cut_off_from_the_log_refuses_and_then_recovers(deployment):
    [node] = deployment.nats().nodes
    gateway = deployment.gateway()

    node.freeze()
    until(lambda: fetch(f"{gateway.url}/readyz").status == 503)

    assert deployment.admin.send("tools/list").status == 503
    node.thaw()
    assert until(lambda: deployment.admin.send("tools/list").status == 200)


@pytest.mark.parametrize("which", [0, 1], ids=["gateway", "invoker"])
def test_a_worker_told_to_stop_finishes_its_calls_and_exits_0(deployment, gate, which):
    deployment.nats()
    worker = start_pair(deployment)[which]
    held = gate.hold(deployment.caller(deployment.register()))

    worker.signal(signal.SIGTERM)
    worker.wait_until(lambda: "stopping" in worker.output)
    gate.open()

    assert text_of(held.result()) == "through"
    assert worker.wait() == 0


def test_no_child_outlives_a_killed_invoker(deployment):
    deployment.nats()
    _, invoker = start_pair(deployment)
    caller = deployment.caller(deployment.register("--clingy"))
    family = [caller.data("report")["pid"], caller.data("fork")["pid"]]

    invoker.kill()

    assert until(lambda: not any(map(is_running, family)))


def test_without_an_admin_token_the_control_plane_lets_nobody_in(deployment):
    deployment.nats()
    deployment.gateway("--open", MCPYARD_ADMIN_TOKEN=None)

    assert deployment.admin.send("tools/list").status == 401
    assert deployment.connect("/mcp").send("tools/list").status == 401
    assert deployment.connect("/mcp").send("tools/list", headers={"Authorization": "Bearer "}).status == 401


def test_a_new_first_secret_key_still_opens_what_the_old_one_sealed(deployment):
    deployment.nats()
    old = start_pair(deployment)
    client = deployment.register()
    deployment.sys("set_account", client=client, account="default", credential="sealed long ago")
    assert [worker.stop() for worker in old] == [0, 0]

    start_pair(deployment, MCPYARD_SECRET_KEY=f"{'n' * 32},{deployment.env['MCPYARD_SECRET_KEY']}")

    assert deployment.caller(client).data("report")["env"]["MCP_UPSTREAM_CREDENTIAL"] == "sealed long ago"


def test_a_worker_signs_in_to_nats_and_says_so_when_it_is_refused(deployment):
    login = {"user": "yard", "password": "open-sesame"}
    deployment.nats(config='authorization { user: yard, password: "open-sesame" }', login=login)
    deployment.env["MCPYARD_NATS_USER"] = "yard"

    refused = deployment.cli("gateway", "--port", free_port(), MCPYARD_NATS_PASSWORD="open-barley")

    assert refused.returncode == 2
    assert "NATS" in refused.stderr
    assert "open-barley" not in refused.stderr
    assert readiness(deployment.gateway(MCPYARD_NATS_PASSWORD="open-sesame").url)
