"""A seeded mutation fuzzer for the router, the scanner, URI templates and signed tokens."""

import argparse
import itertools
import sys
import time
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.fuzz.targets import TARGETS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="shared among the targets")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name, target in TARGETS.items():
        deadline = time.monotonic() + options.seconds / len(TARGETS)
        # A generator for each target makes its inputs the same on a machine of any speed.
        random = Random(f"{options.seed} {name}")
        print(f"{name}: ", end="", flush=True)
        for count in itertools.count(1):
            inputs = target.generate(random)
            try:
                target.check(*inputs)
            except BaseException as error:
                error.add_note(f"Input {count} of seed {options.seed}: {inputs!r}")
                raise
            if time.monotonic() >= deadline:
                break
        print(f"{count} inputs")


if __name__ == "__main__":
    main()
