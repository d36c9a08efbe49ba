"""The plain C under AddressSanitizer and UndefinedBehaviorSanitizer."""

import subprocess
from pathlib import Path

import pytest

HARNESSES = Path(__file__).parents[1] / "fuzz"
SANITIZE = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
SEED = "1"


@pytest.mark.parametrize(
    ("unit", "rounds", "flags"),
    [("ring", 500, []), ("scan", 30_000, []), ("scan", 30_000, ["-DSCAN_PORTABLE"])],
    ids=["ring", "scan", "scan-portable"],
)
def test_harness(compile_c, plain_environment, unit, rounds, flags):
    program = compile_c(f"{unit}.c", HARNESSES / f"{unit}_harness.c", *SANITIZE, *flags)
    done = subprocess.run(
        [program, SEED, str(rounds)], capture_output=True, text=True, env=plain_environment
    )
    assert (done.returncode, done.stdout) == (0, f"{rounds} rounds\n"), done.stderr
