"""Time rkspaces at two commits, on the benchmarks of this checkout.

    python bench/compare.py OLD NEW [arguments for bench/table.py]

Each commit is built into a temporary directory that goes first on the path; the environment is left as it is.
"""

import os
import subprocess
import sys
import tempfile

from table import BENCH_DIRECTORY, format_duration, format_number, print_table, run_benchmarks


def measure_commit(commit, arguments):
    revision = subprocess.check_output(
        ["git", "-C", BENCH_DIRECTORY, "rev-parse", "--verify", f"{commit}^{{commit}}"], text=True
    )
    source = f"git+{BENCH_DIRECTORY.resolve().parent.as_uri()}@{revision.strip()}"
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", directory, source], check=True
        )
        os.environ["PYTHONPATH"] = directory
        benchmarks = run_benchmarks(arguments)[1]
    return {title: records["rkspaces"]["time"] for title, records in benchmarks.items() if "rkspaces" in records}


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    old, new = (measure_commit(commit, sys.argv[3:]) for commit in sys.argv[1:3])
    rows = [
        [title, format_duration(old[title]), format_duration(seconds), f"{format_number(old[title] / seconds)}x"]
        for title, seconds in new.items()
        if title in old
    ]
    print_table(["Benchmark", *sys.argv[1:3], "Speed-up"], rows)
