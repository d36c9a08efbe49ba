"""The parent of the forks of `preloaded.py`. It listens on its standard input."""

import atexit
import contextlib
import gc
import importlib
import marshal
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types

import pydantic

REQUEST_BYTES = 1024 * 1024
READ_AT_START = ("PYTHON", "LC_ALL", "LANG")


def preload(modules):
    for module in modules:
        importlib.import_module(module)
    # pydantic imports most of itself when the first model is defined.
    pydantic.create_model("First", number=int)
    gc.freeze()


def fork_for_each_connection():
    """Returns only in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    tests = os.pidfd_open(os.getppid())
    with socket.socket(fileno=os.dup(0)) as listener:
        while tests not in select.select([listener, tests], [], [])[0]:
            news = listener.accept()[0]
            if os.fork() == 0:
                os.close(tests)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return news
            news.close()
    sys.exit()


def become_what_is_asked(news):
    request, streams, *_ = socket.recv_fds(news, REQUEST_BYTES, 3)
    words, cwd, env = marshal.loads(request)
    if any(name.startswith(READ_AT_START) and os.getenv(name) != env[name] for name in env):
        news.send(b"0")
        os._exit(0)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        report_on(pid, news)
    os.setsid()
    news.send(b"%d" % os.getpid())
    news.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # Or all servers would take each other for their own workers.
    multiprocessing.current_process().authkey = os.urandom(32)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    return list(words)


def report_on(pid, news):
    """Only a parent learns an exit status. If nobody waits for it any more, the fork is killed."""
    try:
        if news in select.select([os.pidfd_open(pid), news], [], [])[0]:
            os.kill(pid, signal.SIGKILL)
        news.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def run(words):
    if words[0] == "-u":  # As this process is.
        del words[0]
    if words[0] == "-P":
        del words[0]
    else:
        sys.path.insert(0, os.getcwd() if words[0] in ("-c", "-m") else os.path.dirname(words[0]))
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(words[1], vars(main))
    elif words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def end_quickly(status):
    """As Python ends, but for freeing every object, which would copy all of the parent's memory."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    preload(sys.argv[1:])
    try:
        run(become_what_is_asked(fork_for_each_connection()))
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            raise
        end_quickly(end.code or 0)
    end_quickly(0)
