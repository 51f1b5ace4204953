"""Unpacks one signed package from the machine's own mirror, without root and without touching the system's lists."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

# Debian 12 ships nats-server 2.9. Debian 13's build is new enough, and runs on 12 as well.
_SUITE = "trixie"
_DEBIAN_KEYS = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_SECONDS = 600

# The hooks belong to the system's own updates: some of them empty its caches.
_PRIVATE_STATE = """
#clear APT::Update;
Dir::State::Lists "{scratch}/lists";
Dir::Cache "{scratch}/cache";
Acquire::Languages "none";
"""
_PRIVATE_SOURCES = """
Dir::Etc::SourceList "{scratch}/sources.list";
Dir::Etc::SourceParts "/dev/null";
Dir::Etc::Preferences "/dev/null";
Dir::Etc::PreferencesParts "/dev/null";
APT::Default-Release "";
"""


class AptError(Exception):
    """The package could not be had from a source."""


def sources() -> Iterator[str | None]:
    """Source lines to try in turn. The last is None: the machine's own sources, which serve on Ubuntu."""
    if _DEBIAN_KEYS.exists():
        for mirror in _mirrors():
            yield f"deb [signed-by={_DEBIAN_KEYS}] {mirror} {_SUITE} main\n"
    yield None


def unpack(package: str, source: str | None, scratch: Path) -> Path:
    """Downloads `package` into `scratch`, and returns the folder that holds its files."""
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "cache").mkdir()
    (scratch / "sources.list").write_text(source or "")
    config = scratch / "apt.conf"
    config.write_text((_PRIVATE_STATE + (_PRIVATE_SOURCES if source else "")).format(scratch=scratch))
    _run("apt-get", "-c", config, "update", "--error-on=any" if source else "--quiet", cwd=scratch)
    _run("apt-get", "-c", config, "download", package, cwd=scratch)
    for archive in scratch.glob("*.deb"):
        _run("dpkg", "-x", archive, scratch / "root")
    return scratch / "root"


def _mirrors() -> list[str]:
    """The mirrors that carry a whole release, which leaves out `bookworm-security` and the like."""
    # Without release info apt also answers where its lists were never fetched, as in most container images.
    targets = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)")
    rows = [line.split() for line in targets.splitlines()]
    mirrors = {row[0] for row in rows if row[2:] == ["main"] and "-" not in row[1]}
    return sorted(mirrors, key=lambda mirror: (not mirror.endswith("/debian/"), mirror))


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise AptError(f"{command[0]} did not finish in {_SECONDS} s.") from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.startswith("E:")]
        raise AptError(f"{command[0]} says: {errors[0] if errors else done.stderr.strip()}")
    return done.stdout
