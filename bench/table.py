"""Run the benchmarks and print each comparison as a row of a Markdown table.

    python bench/table.py [--data DIRECTORY] [--threads N] [--slow] [-k EXPRESSION] [FILES]

Arguments go to pytest. The times are the best of each benchmark's rounds.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

BENCH_DIRECTORY = Path(__file__).parent


def run_benchmarks(arguments, python=sys.executable):
    """Return pytest's exit code, and the record of each implementation for each benchmark title."""
    with tempfile.TemporaryDirectory() as directory:
        result = Path(directory) / "result.json"
        options = ["-q", "-o", f"testpaths={BENCH_DIRECTORY.name}", f"--benchmark-json={result}", "--benchmark-quiet"]
        files = [] if any(argument.endswith(".py") for argument in arguments) else [BENCH_DIRECTORY]
        status = subprocess.run([python, "-m", "pytest", *files, *options, *arguments], stdout=sys.stderr).returncode
        records = json.loads(result.read_text() or "{}").get("benchmarks", []) if result.exists() else []
    benchmarks = defaultdict(dict)
    for record in records:
        info = record["extra_info"]
        benchmarks[record["group"]][info["implementation"]] = info | {
            "time": info["time_scale"] * record["stats"]["min"]
        }
    return status, benchmarks


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def format_number(value):
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}"


def format_notes(name, record):
    entries = []
    for key, value in record["notes"].items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        entries.append(f"{key} {format_number(value) if is_number else value}")
    return f"{name}: {', '.join(entries)}" if entries else ""


def format_row(title, records):
    library_record = records.get("rkspaces")
    peers = {name: record for name, record in records.items() if name != "rkspaces"}
    best = min(peers, key=lambda name: peers[name]["time"], default=None)
    target = next((record["target"] for record in records.values() if record["target"]), None)
    return [
        title,
        format_duration(library_record["time"]) if library_record else "",
        f"{best}, {format_duration(peers[best]['time'])}" if best else "",
        f"{format_number(peers[best]['time'] / library_record['time'])}x" if best and library_record else "",
        f"{format_number(target)}x" if target else "",
        "; ".join(filter(None, (format_notes(name, record) for name, record in records.items()))),
    ]


def print_table(header, rows):
    for cells in header, ["---"] * len(header), *rows:
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    status, benchmarks = run_benchmarks(sys.argv[1:])
    print_table(
        ["Benchmark", "rkspaces", "Fastest peer", "Ratio", "Target", "Checked"],
        [format_row(*item) for item in benchmarks.items()],
    )
    sys.exit(status)
