"""Compare Merganser with bare granian and with other MCP frameworks."""

import argparse
import json
import shutil
import sys
from dataclasses import asdict

from benchmarks import chart, peers, processes, report, runner
from benchmarks.catalog import BENCHMARKS
from benchmarks.model import Options

RESULTS = peers.ROOT / ".benchmarks"
DOCS = peers.ROOT / "docs"
PUBLISHED_ROUNDS_FACTOR = 3


def parse_arguments():
    names = [benchmark.name for benchmark in BENCHMARKS]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("--only", type=lambda text: text.split(","), metavar="NAME,...", help=", ".join(names))
    option("--rounds", type=int, help="default: 3 for most benchmarks")
    option("--seconds", type=int, help="length of a round (default: 2)")
    option("--quick", action="store_true", help="one short round at a tenth of each size")
    option("--no-peers", action="store_true", help="only Merganser and bare granian")
    option("--publish", action="store_true", help="rewrite the figures and the chart in docs/")
    args = parser.parse_args()
    if unknown := set(args.only or ()) - set(names):
        parser.error(f"no benchmark is called {min(unknown)}; choose from {', '.join(names)}")
    if any(count is not None and count < 1 for count in (args.rounds, args.seconds)):
        parser.error("--rounds and --seconds must be at least 1")
    if args.publish and (args.only or args.quick or args.no_peers):
        parser.error("--publish needs a full run: leave out --only, --quick and --no-peers")
    if missing := [name for name in ("wrk", "taskset") if not shutil.which(name)]:
        parser.error(f"install {' and '.join(missing)} first")
    if processes.SERVER_CORE == processes.LOAD_CORE:
        parser.error("two cores are needed: one for the server and one for the load")
    return args


def as_json(runs, circumstances):
    benchmarks = {}
    for benchmark, results in runs:
        targets = []
        for target in benchmark.targets:
            value, verdict = report.judge(target, results)
            targets.append({**asdict(target), "measured": value, "verdict": verdict})
        benchmarks[benchmark.name] = {"contenders": results, "targets": targets}
    return json.dumps({"circumstances": circumstances, "benchmarks": benchmarks}, indent=1)


def main():
    args = parse_arguments()
    options = Options(args.seconds or (1 if args.quick else 2), args.quick)
    factor = PUBLISHED_ROUNDS_FACTOR if args.publish else 1
    plan = [
        (
            benchmark,
            [label for label in benchmark.trials if not (args.no_peers and peers.peer_of(label))],
            args.rounds or (1 if args.quick else benchmark.rounds * factor),
        )
        for benchmark in BENCHMARKS
        if (benchmark.name in args.only if args.only else benchmark.by_default)
    ]
    needed = {peers.peer_of(label) for _, labels, _ in plan for label in labels}
    absent = {peer: peers.install(peer) for peer in peers.PACKAGES if peer in needed}

    processes.become_the_load()
    progress = runner.Progress(sum(len(labels) * rounds for _, labels, rounds in plan))
    runs = [(each[0], runner.run(*each, options, absent, progress)) for each in plan]
    progress.clear()

    circumstances = report.circumstances(options, [peer for peer in absent if not absent[peer]])
    figures, picture = (
        report.markdown(runs, circumstances),
        chart.svg(runs, circumstances["Hardware"]),
    )
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / "results.json").write_text(as_json(runs, circumstances))
    (RESULTS / "results.md").write_text(figures)
    (RESULTS / "results.svg").write_text(picture)
    print(f"{figures}\nWritten to {RESULTS.name}/results.json, .md and .svg")
    if args.publish:
        report.publish(DOCS / "benchmarks.md", figures)
        (DOCS / "benchmarks.svg").write_text(picture)
    if any("failed" in result for _, results in runs for result in results.values()):
        sys.exit("Some contenders failed: see above.")


if __name__ == "__main__":
    main()
