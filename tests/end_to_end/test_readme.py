"""The README's examples work as they are printed."""

import json
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def test_the_shell_example_ends_with_a_working_key(deployment, tmp_path):
    deployment.up(MCPYARD_ADMIN_TOKEN=None, MCPYARD_DATA=None, XDG_DATA_HOME=None, HOME=tmp_path)
    [example] = re.findall(r"```sh\n(sys\(\).*?)```", README, re.DOTALL)
    script = example.replace("http://127.0.0.1:8420", deployment.url)

    printed = subprocess.check_output(
        ["sh", "-ec", script], cwd=ROOT, env={"HOME": tmp_path, "PATH": deployment.env["PATH"]}
    )

    registered, account, minted = (json.loads(line)["result"]["structuredContent"] for line in printed.splitlines())
    assert registered["ready"]
    assert account["ready"]
    assert "git_status" in deployment.connect("/mcp/git", minted["key"]).tools()


def test_every_page_is_linked_and_every_link_has_its_page():
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/*.md")}

    assert set(re.findall(r"\]\((docs/[^)#]+\.md)", README)) == pages
