import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import missing, need_program
from tests.support.servers import ROOT


def mypy():
    if importlib.util.find_spec("mypy") is None:
        missing("mypy is not installed")
    options = ["--strict", "--follow-imports=silent", "--explicit-package-bases"]
    return [sys.executable, "-m", "mypy", *options]


def pyright():
    return [need_program("pyright"), "--pythonpath", sys.executable, "--warnings"]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_types(checker):
    files = [Path(__file__).with_name(name) for name in ("usage.py", "bound_methods.py")]
    done = subprocess.run([*checker(), *files], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
