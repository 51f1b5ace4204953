"""Real processes, always addressed by id. Looking at other processes needs Linux's /proc."""

import random
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import PATIENCE, until

_ports_given = set()


def free_port():
    """A loopback port that is new to this run, and lower than those that outgoing connections take."""
    while True:
        port = random.SystemRandom().randrange(12_000, 30_000)
        if port not in _ports_given:
            _ports_given.add(port)
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port


def accepts_connections(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def is_running(pid):
    """False for a zombie too, since a container's first process may never collect it."""
    return not _status(pid).get("State", "Z").startswith("Z")


def children_of(pid):
    """The live children of a process, as `{pid: command line}`."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        if _status(entry.name).get("PPid") == str(pid) and is_running(entry.name):
            with suppress(OSError):
                found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
    return found


def _status(pid):
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


class Process:
    """A program in a process group of its own, with stdout and stderr in one file."""

    def __init__(self, command, *, env, log, cwd=None):
        self.command, self.env, self.log, self.cwd = [str(word) for word in command], dict(env), log, cwd
        self.start()

    def start(self):
        """Starts it, or starts it again as it was first started."""
        with self.log.open("ab") as log:
            self._popen = subprocess.Popen(
                self.command,
                env=self.env,
                cwd=self.cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    @property
    def pid(self):
        return self._popen.pid

    @property
    def running(self):
        return self._popen.poll() is None

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition, seconds=PATIENCE):
        """Like `until`, but fails at once, with the output, if the process ends first."""

        def holds():
            was_running, outcome = self.running, condition()
            assert outcome or was_running, f"{self.command} exited with {self.wait()}:\n{self.output[-3000:]}"
            return outcome

        return until(holds, seconds)

    def wait(self):
        """Its exit status, once it has one."""
        return self._popen.wait(PATIENCE)

    def stop(self):
        """Sends SIGTERM and returns the exit status."""
        self._popen.terminate()
        return self.wait()

    def kill(self):
        self._popen.kill()
        self.wait()

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def signal(self, number):
        self._popen.send_signal(number)

    def close(self):
        """Ends it, whatever state a test left it in."""
        self.thaw()
        self._popen.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(10)
        self.kill()
