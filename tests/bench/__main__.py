"""Runs benchmarks, each beside its baseline in the same run."""

import argparse
import importlib

NAMES = ["planning", "analysis", "min-plus", "rotor", "checkpointing", "service"]

parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}; all by default")
names = parser.parse_args().names
if unknown := [name for name in names if name not in NAMES]:
    parser.error(f"no benchmark is named {unknown[0]!r}; there are {', '.join(NAMES)}")
for name in names or NAMES:
    importlib.import_module(f"tests.bench.{name.replace('-', '_')}").run()
    print()
