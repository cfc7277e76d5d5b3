"""Runs benchmarks, each beside its baseline in the same run."""

import argparse
import importlib

NAMES = [
    "planning",
    "analysis",
    "min-plus",
    "rotor",
    "strategies",
    "checkpointing",
    "startup",
    "step",
    "speed",
    "variants",
    "sizes",
    "fitting",
    "choosing",
    "refining",
    "configs",
    "flagships",
    "node-counts",
    "service",
    "efficiencies",
    "eager-steps",
    "published",
    "nanotron",
    "layouts",
]


def benchmark(name):
    return importlib.import_module(f"tests.bench.{name.replace('-', '_')}")


parser = argparse.ArgumentParser(
    prog="./dev bench",
    description=__doc__,
    epilog="`published FILE` and `layouts FILE` take the runs in FILE.",
)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}; all by default")
match parser.parse_args().names:
    case ["published" | "layouts" as name, path] if path not in NAMES:
        benchmark(name).run(path)
    case names if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"no benchmark is named {unknown[0]!r}; there are {', '.join(NAMES)}")
    case names:
        for index, name in enumerate(names or NAMES):
            if index:
                print()
            benchmark(name).run()
