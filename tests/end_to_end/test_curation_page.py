"""The examples of docs/curation.md work as they are printed, over the real mcp-server-time and mcp-server-git."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import text_of
from tests.support.curating import is_unknown

PAGE = (Path(__file__).parents[2] / "docs/curation.md").read_text()


def test_the_bundle_and_the_composite_do_what_the_page_says(deployment, tmp_path):
    git = ["git", "-C", project := tmp_path / "project", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    project.mkdir()
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--allow-empty", "-m", "Lay the keel"], check=True)
    deployment.up(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    said, listed = {}, {}

    for example in re.findall(r"```json\n(.*?)```", PAGE.replace("/srv/project", str(project)), re.DOTALL):
        name, arguments = json.loads(example).values()
        if name == "sys_mint_key":
            agent = deployment.connect("/mcp-custom/release", deployment.admin.data(name, **arguments)["key"])
        elif name.startswith("sys_"):
            assert deployment.admin.data(name, **arguments).get("ready", True)
        else:
            listed[name], said[name] = set(agent.tools()), text_of(agent.call(name, **arguments))

    assert listed["history"] == set(re.findall(r"`(\w+)`", re.search(r"There it lists (.*?):", PAGE, re.DOTALL)[1]))
    assert "Lay the keel" in said["history"]
    assert listed["cut_release"] == {"history", "cut_release"}
    assert re.search(r"release/\w+day", said["cut_release"])[0] in subprocess.check_output([*git, "branch"], text=True)
    assert is_unknown(agent, "repo__git_create_branch")
