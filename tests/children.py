"""Child processes, forked from a server that has done the imports but has started no backend.

A fork runs its code as `python -c` would, and ends as a script does, with `atexit` and its threads.
"""

import atexit
import collections
import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

_IMPORTED = "jax.numpy", "llvmlite.binding", "numpy.testing", "parajax"
# XLA reads these when its backend starts. Any other variable may be read by an import.
_READ_LATE = "XLA_FLAGS", "PJRT_NPROC"
_idle = collections.defaultdict(list)  # the servers for each environment


@contextlib.contextmanager
def _server(environment):
    idle = _idle[frozenset(environment.items())]
    try:
        server = idle.pop()
    except IndexError:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        server = subprocess.Popen([sys.executable, "-P", __file__], env=environment, **pipes)
        atexit.register(server.communicate)
    yield server
    idle.append(server)


def run_forked(command, environment, timeout):
    """`subprocess.run` for `python -c`, with the output as text."""
    late = {name: x for name, x in environment.items() if name in _READ_LATE}
    early = {name: x for name, x in environment.items() if name not in late}
    with _server(early) as server, tempfile.TemporaryDirectory() as folder:
        outputs = [str(Path(folder, name)) for name in ("stdout", "stderr")]
        print(json.dumps([command[2:], late, os.getcwd(), outputs]), file=server.stdin, flush=True)
        kill = functools.partial(os.kill, int(server.stdout.readline()), signal.SIGKILL)
        start, timer = time.monotonic(), threading.Timer(timeout, kill)
        try:
            timer.start()
            status = int(server.stdout.readline())
        except BaseException:
            kill()
            raise
        finally:
            timer.cancel()
            timer.join()
        texts = [Path(x).read_text() for x in outputs]
    if status == -signal.SIGKILL and time.monotonic() - start > timeout:
        raise subprocess.TimeoutExpired(command, timeout, *texts)
    return subprocess.CompletedProcess(command, status, *texts)


def die_after(seconds):
    """Start a process that kills this one, which has no chance to clean up."""
    if sys.platform != "win32":
        return subprocess.Popen(["sh", "-c", f"sleep {seconds}; kill -KILL {os.getpid()}"])
    code = f"import os, time; print(flush=True); time.sleep({seconds}); os.kill({os.getpid()}, 9)"
    killer = subprocess.Popen([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE)
    killer.stdout.readline()  # it has started
    return killer


def die():
    if sys.platform == "win32":  # under Wine, a process that kills itself now and then hangs
        die_after(0).wait()
    else:
        os.kill(os.getpid(), signal.SIGKILL)


def _serve():
    """Returns only in a fork, with the code that it is to run."""
    for name in _IMPORTED:
        importlib.import_module(name)
    gc.freeze()  # or each fork's collections would copy all pages
    gc.set_threshold(100_000)
    for request in sys.stdin:
        (code, *arguments), variables, folder, outputs = json.loads(request)
        if child := os.fork():
            print(child, flush=True)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for descriptor, path in enumerate([os.devnull, *outputs]):
            with open(path, "w" if descriptor else "r") as file:
                os.dup2(file.fileno(), descriptor)
        os.chdir(folder)
        os.environ.update(variables)
        sys.argv = ["-c", *arguments]
        return code
    sys.exit()


if __name__ == "__main__":
    script, server = _serve(), sys.modules["__main__"]
    sys.modules["__main__"] = main = types.ModuleType("__main__")  # where pickle looks
    exec(script, vars(main))
