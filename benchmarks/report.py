"""Results as Markdown."""

import math
import operator
import platform
import re
import shutil
import subprocess
from datetime import date
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.peers import PACKAGES

_RELATIONS = {"≥": operator.ge, "≤": operator.le}
_BUSY_PERCENT = 70
_MARKED = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)


def number(value):
    """Three significant digits: the noise is larger than a fourth."""
    if not value:
        return "0"
    places = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, places):,.{max(places, 0)}f}"


def _program_version(program):
    if not shutil.which(program):
        return "absent"
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"\d+\.\d+\.\d+", output)
    return found[0] if found else "unknown"


def circumstances(options, peers):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ("merganser", "granian", "uvloop", "msgspec")
    return {
        "Date": date.today().isoformat(),
        "Hardware": f"{model[1] if model else 'CPU'} ({platform.machine()}), "
        f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB",
        "System": f"Linux {platform.release()}, Python {platform.python_version()}",
        "Programs": ", ".join(
            f"{name} {_program_version(name)}" for name in ("wrk", "redis-server", "node")
        ),
        "Rounds": f"{options.seconds} s each"
        + (". A quick run, at a tenth of each size: the figures mean little." * options.quick),
        "Merganser": ", ".join(f"`{name}=={version(name)}`" for name in libraries),
        **{peer: ", ".join(f"`{package}`" for package in PACKAGES[peer]) for peer in peers},
    }


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def judge(target, results):
    """The measured value and the verdict."""
    value, base = (
        results.get(label, {}).get("medians", {}).get(target.figure) if label else 1
        for label in (target.contender, target.against)
    )
    if value is None or not base:
        return None, "not measured"
    met = _RELATIONS[target.relation](value / base, target.bound)
    return value / base, "met" if met else "missed"


def _targets(runs):
    rows = []
    for benchmark, results in runs:
        for target in benchmark.targets:
            value, verdict = judge(target, results)
            ratio = f" ÷ {target.against}" if target.against else ""
            rows.append(
                [
                    f"`{benchmark.name}`",
                    f"{target.figure}: {target.contender}{ratio}",
                    f"{target.relation} {target.bound}",
                    "" if value is None else number(value),
                    "**missed**" if verdict == "missed" else verdict,
                ]
            )
    return _table(["Benchmark", "Figure", "Target", "Measured", "Verdict"], rows)


def _section(benchmark, results):
    measured = {label: result for label, result in results.items() if "medians" in result}
    notes = [
        f"{label} {word}: {result[key].splitlines()[0]}"
        for label, result in results.items()
        for key, word in (("absent", "is absent"), ("failed", "failed"))
        if key in result
    ]
    table = ""
    if measured:
        first_label, first = next(iter(measured.items()))
        headline, *others = first["medians"]
        rows = []
        for label, result in measured.items():
            medians, values = result["medians"], [each[headline] for each in result["rounds"]]
            spread = f"{number(min(values))} to {number(max(values))}"
            ratio = number(first["medians"][headline] / medians[headline])
            rows.append([label, number(medians[headline]), spread, ratio])
            rows[-1] += [number(medians[name]) for name in others]
            if medians.get("load CPU %", 0) >= _BUSY_PERCENT:
                notes.append(f"{label}: the load was busy enough to hold the server back.")
        header = ["", headline, f"Range of {len(first['rounds'])}", f"{first_label} ÷ this"]
        table = _table(header + others, rows)
    heading = f"### {benchmark.title} (`{benchmark.name}`)\n"
    return "\n".join(filter(None, [heading, table, "".join(f"- {note}\n" for note in notes)]))


def markdown(runs, circumstances):
    return "\n".join(
        [
            f"### Targets\n\n{_targets(runs)}",
            *(_section(benchmark, results) for benchmark, results in runs),
            f"### Versions and hardware\n\n{_table(['', ''], map(list, circumstances.items()))}",
        ]
    )


def publish(page, figures):
    text = f"\n![Merganser beside bare granian and other frameworks](benchmarks.svg)\n\n{figures}\n"
    rewritten, found = _MARKED.subn(lambda _: text, page.read_text())
    if not found:
        raise SystemExit(f"{page} has no markers for the figures")
    page.write_text(rewritten)
