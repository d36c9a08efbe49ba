"""A short run of each target with a fixed count. run.py goes on for as long as it is told to."""

from random import Random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_targets_checks_hold(name):
    target, random = TARGETS[name], Random(0)
    for _ in range(2_000):
        target.check(*target.generate(random))
