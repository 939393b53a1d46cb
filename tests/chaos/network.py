"""Machines on a switch, made of network namespaces and a bridge. Nothing leads out of them."""

import ctypes
import os
import shutil
import subprocess

CLONE_NEWNET = 0x40000000
TOOLS = ("ip", "mount", "nsenter", "setpriv", "unshare")


def isolated(*command):
    """Runs as process 1 of new namespaces, which end with it, and it with the caller."""
    user = ["--map-root-user"] if os.getuid() else []
    spaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["setpriv", "--pdeathsig", "KILL", "unshare", *user, *spaces, *command]


def why_not():
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        return f"The chaos run needs {', '.join(missing)} on the PATH. Install iproute2 and util-linux."
    trial = "ip link add name b0 type bridge && ip link add name v0 type veth peer name v1"
    result = subprocess.run(isolated("sh", "-c", trial), capture_output=True, text=True)
    if result.returncode:
        return (
            f"The chaos run cannot make network namespaces here: {result.stderr.strip()}. Run it as root, or allow "
            "user namespaces; a container needs --privileged."
        )


def _run(command):
    subprocess.run(command.split(), check=True)


def set_up():
    for folder in ("/run", "/dev/shm"):
        _run(f"mount -t tmpfs tmpfs {folder}")
    _run("ip link set dev lo up")
    _run("ip link add name switch up type bridge")


class Machine:
    def __init__(self, name, number):
        self.name, self.ip, self.namespace = name, f"10.0.0.{number}", f"/run/netns/{name}"
        _run(f"ip netns add {name}")
        _run(f"ip link add name {name} up master switch type veth peer name eth0 netns {name}")
        for setting in ("link set dev lo up", f"address add {self.ip}/24 dev eth0", "link set dev eth0 up"):
            _run(f"nsenter --net={self.namespace} ip {setting}")

    def cut_off(self):
        """Its link stays up, and its packets vanish, so neither side is told."""
        _run(f"ip link set dev {self.name} nomaster")

    def reconnect(self):
        _run(f"ip link set dev {self.name} master switch")


def move_to(namespace):
    """Moves this process, which must have one thread."""
    with open(namespace) as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"Cannot enter {namespace}")
