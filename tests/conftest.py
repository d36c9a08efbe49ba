import contextlib
import gc
import shlex
import uuid

import pytest
import trustme

from tests.support.deployments import WORKERS, deploy
from tests.support.preloaded import LIBRARIES, forking, python
from tests.support.wire import assert_holds_nothing


def pytest_addoption(parser):
    parser.addoption("--afresh", action="store_true", help="start no server or command as a fork")


def pytest_configure(config):
    if not config.getoption("afresh"):
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(forking())
        if config.getoption("numprocesses", None):
            stack.enter_context(forking(LIBRARIES))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Each of its workers collects every test, and so imports every library."""
    if len(command := python(LIBRARIES)) > 1:
        for spec in specs:
            spec.python = shlex.join(command)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported now lasts, and each full collection would spend half a second on it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    """Long waits go first, and small files that never wait go last, so no core idles at the end."""
    places = dict.fromkeys(("tasks", "transports", "typing", "web"), -1)
    places |= dict.fromkeys(("protocol", "signature", "values"), 1)
    items.sort(key=lambda item: places.get(item.path.parent.name, 0))


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def _own_state_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MERGANSER_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_public_authorities(tmp_path_factory):
    """Tests stay on loopback, and every HTTP or Redis client would take 50 ms to load them."""
    trustme.CA().cert_pem.write_to_path(file := tmp_path_factory.mktemp("trust") / "unused.pem")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(file))
        patch.delenv("NODE_EXTRA_CA_CERTS", raising=False)
        yield


@pytest.fixture(scope="session")
def deployments():
    """Each kind of deployment of the test app is started once, when a test first needs it."""
    running = {}
    with contextlib.ExitStack() as stack:

        def get(kind):
            if kind not in running:
                running[kind] = stack.enter_context(deploy(kind))
            return running[kind]

        yield get


@pytest.fixture
def use(deployments):
    """Gives a shared deployment, and afterwards checks that the test left nothing in it."""
    used = []

    def use(kind):
        used.append(deployments(kind))
        return used[-1]

    yield use
    for server in used:
        assert_holds_nothing(server, server.worker_count)


@pytest.fixture
def server(use):
    return use("merganser")


@pytest.fixture(params=[kind for kind, workers in WORKERS.items() if workers == 1])
def any_runner(use, request):
    return use(request.param)


@pytest.fixture(params=["merganser", "rsgi", "uvicorn", "workers", "redis"])
def anywhere(use, request):
    return use(request.param)


@pytest.fixture
def tag():
    return uuid.uuid4().hex
