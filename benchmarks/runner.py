"""Run a benchmark's rounds, interleaved, and take the medians."""

import contextlib
import statistics
import sys
import time

from benchmarks.peers import peer_of


class Progress:
    """One line that rewrites itself on a terminal, and a line a step elsewhere."""

    def __init__(self, total):
        self._total, self._done, self._start = total, 0, time.monotonic()

    def step(self, text):
        filled = 20 * self._done // self._total
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        line = f"[{'#' * filled:<20}] {minutes}:{seconds:02} {text}"
        print(line, end="\x1b[K\r" if sys.stderr.isatty() else "\n", file=sys.stderr)
        self._done += 1

    def clear(self):
        if sys.stderr.isatty():
            print(end="\x1b[K", file=sys.stderr, flush=True)


def run(benchmark, labels, rounds, options, absent, progress):
    """By contender: its `rounds` and their `medians`, or why it is `absent`, or how it `failed`."""
    results = {label: {"rounds": []} for label in labels}
    measures = {}
    for label in labels:
        if reason := absent.get(peer_of(label)):
            results[label] = {"absent": reason}
    with contextlib.ExitStack() as servers:
        for number in range(rounds):
            # Back and forth, so that a drift in the machine's speed favours nobody.
            for label in reversed(labels) if number % 2 else labels:
                progress.step(f"{benchmark.name}, round {number + 1} of {rounds}: {label}")
                if "rounds" not in results[label]:
                    continue
                try:
                    if label not in measures:
                        measures[label] = servers.enter_context(benchmark.trials[label](options))
                    results[label]["rounds"].append(measures[label]())
                except Exception as error:
                    results[label] = {"failed": f"{type(error).__name__}: {error}"}
                    progress.clear()
                    print(f"{label} failed. {results[label]['failed']}", file=sys.stderr)
    for result in results.values():
        if samples := result.get("rounds"):
            result["medians"] = {k: statistics.median(s[k] for s in samples) for k in samples[0]}
    return results
