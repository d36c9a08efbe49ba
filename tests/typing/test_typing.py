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
@pytest.mark.parametrize("name", ["usage.py", "bound_methods.py"])
def test_types(checker, name):
    command = [*checker(), Path(__file__).with_name(name)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
