#!/usr/bin/env python3
"""Train on two hosts that only TCP joins, kill each, and resume. Name some checks, or none for all.

A host has its own network, name, shared memory and folder `local`. Both lie inside one fresh set of
namespaces, so the machine's own network is never touched, and nothing is left behind.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import click
import numpy as np
from forked import ONE_CORE, here, write_text

from nnlm.network.checkpoint import load_checkpoint

UNSHARE = "unshare", "-rn", "--pid", "--fork", "--kill-child", "--mount-proc"
NO_NAMESPACES = 77  # as an exit code
OUTSIDE = "CHECK_HOSTS_OUTSIDE"  # this variable names the machine's own network
ADDRESSES = {"first": "192.0.2.1", "second": "192.0.2.2"}  # the first has mpiexec and rank 0
PATIENCE_SECONDS, ENDING_SECONDS = 300, 20
STEPS = 24
CONFIG = f"""
model:
  layers:
    - {{type: embedding, size: 8}}
    - {{type: dropout}}
    - {{type: fsmn, size: 128, order: 3}}
    - {{type: linear, size: 128, activation: relu}}
    - {{type: linear, size: 32}}
    - {{type: nce, noise: 16}}
data: {{train: train.txt, valid: valid.txt}}
training:
  mode: streamed
  batch_size: 6
  chunk_size: 16
  max_steps: {STEPS}
  checkpoint_every: 4
  optimizer: {{type: muon, learning_rate: 0.01}}
"""
# Stands in for rsh. mpiexec gives it a host and a command for that host's shell.
REMOTE_SHELL = """#!/bin/sh
host=$1; shift
exec nsenter --target "$(cat "$host.pid")" --net --uts --ipc --mount --wdns="$PWD" sh -c "$*"
"""
# Waiting ranks then sleep, and leave the few cores to those that work.
SLEEPY = {"MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1", "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "16"}


IMPATIENT = "import nnlm.__main__, nnlm.backend.ranks as r; r._SILENT_SECONDS = 5; nnlm.__main__.main()"


def require(condition, failure):
    if not condition:
        raise click.ClickException(failure)


def network_of(process):
    return Path(f"/proc/{process}/ns/net").readlink()


def on(host, command):
    subprocess.run(["./rsh", host, command], check=True)


def keeper(host):
    """The process that keeps a host's namespaces alive."""
    return int(Path(f"{host}.pid").read_text())


def make_hosts():
    Path("rsh").write_text(REMOTE_SHELL)
    Path("rsh").chmod(0o755)
    Path("local").mkdir()
    Path("job.log").touch()
    Path("hosts").write_text("".join(f"{address} {host}\n" for host, address in ADDRESSES.items()))
    subprocess.run(["mount", "--bind", "hosts", "/etc/hosts"], check=True)
    for host in ADDRESSES:
        command = ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", "echo; exec sleep infinity"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        require(process.stdout.readline(), f"cannot make the host '{host}'")
        Path(f"{host}.pid").write_text(str(process.pid))
    ends = [f"name wire netns {keeper(host)}".split() for host in ADDRESSES]
    subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
    for host, address in ADDRESSES.items():
        on(host, f"hostname {host} && ip address add {address}/24 dev wire && ip link set lo up")
        on(host, "mount -t sysfs none /sys && mount -t tmpfs none /dev/shm && mount -t tmpfs none local")
    plug_in()


def plug_in():
    """MPI passes over a link that the kernel has yet to report as up, which can take a second."""
    for host in ADDRESSES:
        on(host, "ip link set wire up")
    states = [seen_from(host, "/sys/class/net/wire/operstate") for host in ADDRESSES]
    wait_until(lambda: all(state.read_text() == "up\n" for state in states), 10, "the link is still down")


def processes(host):
    """Those that a job has on this host."""
    found, network = [], network_of(keeper(host))
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            if int(path.name) != keeper(host) and network_of(path.name) == network:
                found.append(int(path.name))
    return found


def link_bytes():
    """What the first host has received and sent."""
    lines = Path(f"/proc/{keeper('first')}/net/dev").read_text().splitlines()
    (counters,) = (line.partition(":")[2].split() for line in lines if "wire:" in line)
    return np.array([int(counters[0]), int(counters[8])])


def launch(run, *settings, ranks=(2, 2), second=(), threads=1, program=("-m", "nnlm")):
    """`second` has the second host's own variables, and `threads` is for each of its ranks."""
    train = [sys.executable, *program, "train", "config.yaml", "--device=cpu", f"--output={run}"]
    train += [f"--set={setting}" for setting in settings]
    command = ["nsenter", f"--target={keeper('first')}", "--net", "--uts", "--ipc", "--mount"]
    command += [f"--wdns={Path.cwd()}", "mpiexec", "-launcher", "rsh", "-launcher-exec", "./rsh"]
    command += ["-hosts", f"first:{ranks[0]},second:{ranks[1]}", "-n", str(ranks[0]), *train, "--threads=1"]
    command += [":", "-n", str(ranks[1]), "env", *second, *train, f"--threads={threads}"]
    with Path("job.log").open("w") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def job_log():
    return Path("job.log").read_text()


def finish(run, *settings, code=0, **options):
    ended = launch(run, *settings, **options).wait(PATIENCE_SECONDS)
    require(ended == code, f"the job in '{run}' ended with {ended}:\n{job_log()}")


def seen_from(host, path):
    return Path(f"/proc/{keeper(host)}/root{Path(path).absolute()}")


def saved(run):
    return load_checkpoint(seen_from("first", run) / "last.h5")


def wait_until(condition, seconds, failure):
    """Return the seconds that it took."""
    start = time.monotonic()
    while not condition():
        require(time.monotonic() - start < seconds, f"{failure} after {seconds} s:\n{job_log()}")
        time.sleep(0.005)
    return time.monotonic() - start


def launch_until_saved(run, *settings, **options):
    job, last = launch(run, *settings, **options), seen_from("first", run) / "last.h5"
    wait_until(lambda: last.exists() or job.poll() is not None, PATIENCE_SECONDS, "nothing is saved")
    require(job.poll() is None, f"the job ended too soon:\n{job_log()}")
    return job


def kill(host, run, *settings, unplug=False, **options):
    """Kill all of a host's processes once the run has saved, and say how soon the job ended."""
    job, victims = launch_until_saved(run, *settings, **options), processes(host)
    if unplug:
        on(host, "ip link set wire down")
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none lives to report another's death
        for process in victims:
            with suppress(ProcessLookupError):
                os.kill(process, number)
    seconds = wait_until(lambda: not any(map(processes, ADDRESSES)), ENDING_SECONDS, "ranks are left")
    plug_in()
    step = saved(run).progress["step"]
    require(job.wait() and step < STEPS, f"the killed job ended with {job.returncode}, at step {step}")
    return f"the {host} host was killed after step {step}, and the job ended in {seconds:.1f} s"


def largest_difference(run, other):
    ours, theirs = saved(run).parameters, saved(other).parameters
    return max(np.abs(ours[name] - theirs[name]).max() for name in ours)


def require_same_bits(run, other):
    require(not (found := largest_difference(run, other)), f"'{run}' differs from '{other}' by {found:.1e}")


def require_near_one_rank(run, tolerance=1e-4):
    if not Path("one").exists():
        here("train", "config.yaml", *ONE_CORE, "--output=one")
    difference = largest_difference(run, "one")
    require(difference < tolerance, f"'{run}' differs from one rank's weights by {difference:.1e}")
    return f"the weights are within {difference:.1e} of one rank's"


@cache
def undisturbed():
    """Train in 'whole', and return the bytes that crossed the link."""
    before = link_bytes()
    finish("whole")
    return link_bytes() - before


def tcp():
    crossed = undisturbed()
    specs = saved("whole").graph.parameters.values()
    least = 4 * STEPS * sum(spec.size for spec in specs if not spec.rows)  # each host needs the other's sum
    require(crossed.min() >= least, f"only {crossed} bytes crossed the link, and the gradients have {least}")
    yield f"{crossed[0]:,} bytes came in and {crossed[1]:,} went out, for dense gradients of {least:,}"
    yield require_near_one_rank("whole")


def resumes_after_losing(host, run, **options):
    undisturbed()
    yield kill(host, run, **options)
    finish(run)
    require_same_bits(run, "whole")
    yield "it resumed to the same bits"


def unplugged():
    """As in a power cut, no connection is closed. The ranks wait 5 seconds here, and not 5 minutes."""
    return resumes_after_losing("second", "unplugged", unplug=True, program=("-c", IMPATIENT))


def warned():
    undisturbed()
    job = launch_until_saved("warned")
    ranks = [each for each in processes("second") if Path(f"/proc/{each}/exe").samefile(sys.executable)]
    os.kill(min(ranks), signal.SIGUSR1)
    code = job.wait(ENDING_SECONDS)
    require(code == 128 + signal.SIGUSR1, f"the job ended with {code}:\n{job_log()}")
    yield f"after SIGUSR1 to one rank, all stopped at step {saved('warned').progress['step']}"
    finish("warned")
    require_same_bits("warned", "whole")
    yield "it resumed to the same bits"


def uneven():
    options = {"ranks": (3, 1), "threads": 2}
    yield kill("second", "uneven")
    finish("uneven", **options)
    require("round differently" not in job_log(), f"the ranks drifted apart:\n{job_log()}")
    yield f"resumed on three ranks and one of two threads, {require_near_one_rank('uneven')}"


def unlike():
    """The second host compiles for a processor without bfloat16 or fused multiply-adds, in its own cache."""
    options = {"second": ["NUMBA_CPU_NAME=generic", f"NUMBA_CACHE_DIR={Path('local').absolute()}"]}
    finish("unlike", **options)
    yield require_near_one_rank("unlike")
    yield next((line for line in job_log().splitlines() if "round differently" in line), "no rank drifted")
    narrow = "training.precision=bfloat16"
    finish("unlike-whole", narrow, **options)
    yield next(line for line in job_log().splitlines() if "no fast bfloat16" in line)
    yield "in bfloat16, " + kill("second", "unlike-lost", narrow, **options)
    finish("unlike-lost", narrow, **options)
    require_same_bits("unlike-lost", "unlike-whole")  # which fails if ranks had drifted when they saved
    yield "it resumed to the same bits"


def unshared():
    def refusal(*settings):
        finish("local/refused", *settings, code=2, ranks=(1, 1))
        line = next(line for line in job_log().splitlines() if "nnlm: error" in line)
        require("on second" in line, f"the refusal does not name the host: {line}")
        return line

    undisturbed()
    yield refusal()
    copies = "data.train=local/train.h5"
    shutil.copy("whole/data/train.h5", seen_from("first", "local/train.h5"))
    shutil.copy("whole/data/valid.h5", seen_from("second", "local/train.h5"))
    yield refusal(copies)
    shutil.copy("whole/data/train.h5", seen_from("second", "local/train.h5"))
    yield "with a copy of the corpus on each host, " + kill("second", "local/run", copies)
    finish("local/run", copies)
    require_same_bits("local/run", "whole")
    yield "it resumed to the same bits"


CHECKS = {
    "tcp": tcp,
    "lose-first": lambda: resumes_after_losing("first", "lost-first"),
    "lose-second": lambda: resumes_after_losing("second", "lost-second"),
    "unplugged": unplugged,
    "warned": warned,
    "uneven": uneven,
    "unlike": unlike,
    "unshared": unshared,
}


def why_no_namespaces():
    if missing := [name for name in ("unshare", "nsenter", "ip", "mpiexec") if not shutil.which(name)]:
        return f"{', '.join(missing)} cannot be found"
    trial = "ip link add name wire type veth peer name other && mount -t sysfs none /sys"
    done = subprocess.run([*UNSHARE, "sh", "-c", trial], capture_output=True, text=True)
    return done.returncode and f"namespaces are not allowed here: {done.stderr.strip()}"


@click.command(help=__doc__)
@click.argument("checks", nargs=-1, type=click.Choice(list(CHECKS)))
def main(checks):
    network = str(network_of("self"))
    if os.environ.get(OUTSIDE, network) == network:
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
        if reason := why_no_namespaces():
            click.echo(reason, err=True)
            sys.exit(NO_NAMESPACES)
        with tempfile.TemporaryDirectory() as folder:
            command = [*UNSHARE, sys.executable, Path(__file__).absolute(), *checks]
            sys.exit(
                subprocess.run(command, cwd=folder, env=os.environ | SLEEPY | {OUTSIDE: network}).returncode
            )
    make_hosts()
    Path("config.yaml").write_text(CONFIG)
    write_text("train.txt", 0, 400)
    write_text("valid.txt", 1, 50)
    for name in checks or CHECKS:
        for line in CHECKS[name]():
            click.echo(f"{name}: {line}")


if __name__ == "__main__":
    main()
