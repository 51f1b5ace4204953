"""Checks of deploy/ with the real tools. `make check-deploy` fetches those and runs the `check_*.py` files."""

import json
import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def deploy():
    return Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="session")
def run():
    def run(*command, input=None, **variables):
        words, env = list(map(str, command)), {"PATH": os.environ["PATH"]} | variables
        return subprocess.run(words, env=env, input=input, capture_output=True, text=True)

    return run


@pytest.fixture(scope="session")
def secrets():
    """As `openssl rand -hex` makes them: one that begins with a digit is a trap for NATS."""
    names = [f"NATS_{user}_PASSWORD" for user in ("GATEWAY", "INVOKER", "AUDITOR", "ROUTE")]
    return {name: f"{n}e5b" * 16 for n, name in enumerate([*names, "MCPYARD_SECRET_KEY", "MCPYARD_ADMIN_TOKEN"])}


@pytest.fixture(scope="session")
def compose(deploy, run):
    command = ["docker-compose", "--env-file", os.devnull, "--file", deploy / "compose.yaml"]
    return lambda variables: run(*command, "config", "--format", "json", **variables)


@pytest.fixture(scope="session")
def services(compose, secrets):
    resolved = compose(secrets)
    assert resolved.returncode == 0, resolved.stderr
    return json.loads(resolved.stdout)["services"]
