import os
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import need_program

CSRC = Path(__file__).parents[2] / "csrc"


@pytest.fixture(scope="session")
def plain_environment():
    """Without the sanitizer settings of tests/fuzz/sanitize.sh, which are meant for Python."""
    return {k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", "ASAN_OPTIONS")}


@pytest.fixture(scope="session")
def compile_c(tmp_path_factory, plain_environment):
    """Builds one file of csrc/, with further arguments for gcc, and gives the output's path."""
    gcc = need_program("gcc")

    def build(source, *arguments):
        output = tmp_path_factory.mktemp("c") / "output"
        strict = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror"]
        command = [gcc, *strict, "-I", CSRC, CSRC / source, *arguments, "-o", output]
        subprocess.run(command, check=True, env=plain_environment)
        return output

    return build
