"""Running jobs in another process, so that a crash or an endless loop costs one job."""

import faulthandler
import multiprocessing
import signal

# Machine code is never freed, so a process that compiles without end has to be replaced.
_JOBS_PER_PROCESS = 1500


class CrashError(Exception):
    """The process died or hung."""


def _serve(connection):
    faulthandler.enable(all_threads=False)
    while True:
        try:
            func, args = connection.recv()
        except EOFError:
            return
        connection.send(func(*args))


class Worker:
    """A context manager for one process, which is started again whenever it is needed."""

    def __init__(self, timeout):
        self._timeout = timeout
        self._process = self._connection = None
        self.jobs = 0  # that the present process was given

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def call(self, func, *args):
        if self.jobs >= _JOBS_PER_PROCESS:
            self.stop()
        if self._process is None:
            self._start()
        self.jobs += 1
        try:
            self._connection.send((func, args))
            if self._connection.poll(self._timeout):
                return self._connection.recv()
            cause = f"no answer in {self._timeout} s"
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        self.stop()
        raise CrashError(cause)

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
        self._process, self.jobs = None, 0
