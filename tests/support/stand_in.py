"""In place of `python` in a command: has `fork_server.py` run it, and ends as that fork does.

It is started very often, and so uses the modules that `signal` and `socket` only wrap.
"""

import _signal
import _socket
import marshal
import os
import sys

KIND = _socket.AF_UNIX, _socket.SOCK_SEQPACKET


def fork(address, words, cwd, env, streams):
    """The connection that will tell its exit status, and its pid, which is 0 if it was refused."""
    news = _socket.socket(*KIND)
    news.connect(address)
    descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in streams)
    passed = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors
    news.sendmsg([marshal.dumps((words, cwd, dict(env)))], [passed])
    if not (pid := next_number(news)):
        news.close()
    return news, pid


def next_number(news):
    return int(news.recv(16))


def main(address, *words):
    news, pid = fork(address, words, os.getcwd(), os.environ, (0, 1, 2))
    if not pid:
        os.execv(sys.executable, [sys.executable, *words])
    for number in (_signal.SIGTERM, _signal.SIGINT):
        _signal.signal(number, lambda number, _: os.kill(pid, number))
    os.closerange(0, 2)  # Or the other end of a pipe would not see the fork close it.
    if (status := next_number(news)) < 0:
        if status != -_signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
