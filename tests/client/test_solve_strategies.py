"""`meshplan solve strategies`."""

import copy
import gzip
import itertools
import json
import random

import pytest

from tests.examples import EXAMPLES
from tests.strategy_problems import cost_of

TEXT = (EXAMPLES / "strategies.json").read_text()
PROBLEM = json.loads(TEXT)["problem"]
RESULT = {"cost": "29", "lower_bound": "29", "strategies": [1, 1, 1]}
GZIPPED = gzip.compress(TEXT.encode())


@pytest.fixture
def solve(command, tmp_path):
    def run(data, *flags):
        (tmp_path / "problem").write_bytes(data)
        return command("solve", "strategies", tmp_path / "problem", *flags)

    return run


def encoded(problem):
    return json.dumps({"problem": problem}).encode()


def changed(*path, to):
    """The example's file with one value replaced."""
    parent = problem = copy.deepcopy(PROBLEM)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = to
    return encoded(problem)


def random_problem(seed, nodes, edges, costs):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 4) for _ in range(nodes)]
    pairs = [rng.choices(range(nodes), k=2) for _ in range(edges)]
    problem = {
        "nodes": {
            "intervals": [sorted(rng.choices(range(10), k=2)) for _ in sizes],
            "costs": [rng.choices(costs, k=size) for size in sizes],
            "usages": [rng.sample([1, *rng.choices(range(20), k=n - 1)], n) for n in sizes],
        },
        "edges": {
            "nodes": pairs,
            "costs": [rng.choices(costs, k=sizes[u] * sizes[v]) for u, v in pairs],
        },
    }
    return problem | {"usage_limit": 2 * nodes}


def test_it_prints_the_cost_the_bound_and_the_strategies(solve):
    assert solve(TEXT.encode()) == (0, "cost 29\nlower bound 29 (optimal)\n1 1 1\n", "")


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r\n").encode(),
        f"\n {TEXT}\n\n".encode(),
        GZIPPED,
        gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        json.dumps({"problem": PROBLEM}, sort_keys=True).encode(),
        changed("usage_limit", to=10.0),
        changed("name", to={"nodes": [["é", None], {"costs": 1.5}]}),
    ],
    ids=["bom", "utf-16", "no-bom", "crlf", "blank", "gzip", "all", "sorted", "float", "unknown"],
)
def test_it_reads_files_as_people_save_them(solve, data):
    status, out, _ = solve(data, "--json")
    assert (status, json.loads(out)) == (0, RESULT)


@pytest.mark.parametrize("costs", [range(100), range(-50, 50), [3, 10**18, 2**63 - 1]])
def test_small_problems_get_the_optimum_of_brute_force(solve, costs):
    for seed in range(5):
        problem = random_problem(seed, 6, 12, costs)
        choices = itertools.product(*(range(len(row)) for row in problem["nodes"]["costs"]))
        optimum = min({cost_of(problem, each) for each in choices} - {None})
        result = json.loads(solve(encoded(problem), "--json")[1])
        assert cost_of(problem, result["strategies"]) == optimum
        assert result["cost"] == result["lower_bound"] == str(optimum)


@pytest.mark.parametrize("seconds", ["0.001", "0.5"])
def test_any_time_limit_gives_strategies_that_fit_and_a_bound(solve, seconds):
    problem = random_problem(0, 2000, 6000, range(100))
    status, out, _ = solve(gzip.compress(encoded(problem)), "--json", "--time-limit", seconds)
    result = json.loads(out)
    assert status == 0
    assert cost_of(problem, result["strategies"]) == int(result["cost"])
    assert 0 < int(result["lower_bound"]) < int(result["cost"])


def test_the_usage_limit_is_optional(solve):
    without = {name: PROBLEM[name] for name in ("nodes", "edges")}
    for data in (encoded(without), changed("usage_limit", to=None)):
        assert json.loads(solve(data, "--json")[1])["cost"] == "22"


def test_a_limit_that_nothing_fits_gets_the_smallest_that_does(solve):
    status, out, error = solve(changed("usage_limit", to=5), "--json")
    assert (status, json.loads(out)) == (3, {"min_usage_limit": "6"})
    assert "the smallest usage_limit that fits is 6" in error
    assert solve(changed("usage_limit", to=6))[0] == 0


BAD_FILES = {
    "invalid JSON at line 1, byte 0, where the file ends": b"",
    "invalid JSON at line 4": TEXT.replace("[0, 3],", "[0, 3]").encode(),
    "its gzip data is cut short": GZIPPED[:-20],
    "its gzip data is damaged": GZIPPED[:-8] + bytes(8),
    "it is nested more than 100 deep": b'{"notes": ' + b"[" * 100_000,
    "the file must be a JSON object": b"[]",
    "problem is missing": json.dumps(PROBLEM).encode(),
    "problem.nodes is given twice": TEXT.replace('"edges"', '"nodes"').encode(),
    "problem.edges.costs is missing": changed("edges", to={"nodes": []}),
    "problem.nodes must be a JSON object": changed("nodes", to=[]),
    "problem.nodes.costs[1] must be a list": changed("nodes", "costs", 1, to=5),
    "problem.nodes.costs[1] is empty": changed("nodes", "costs", 1, to=[]),
    "problem.nodes.costs[1][2] must be a whole": changed("nodes", "costs", 1, 2, to=1.5),
    "problem.nodes.costs[0][1] must be a whole": changed("nodes", "costs", 0, 1, to="14"),
    "problem.edges.costs[1][0] must be a whole": changed("edges", "costs", 1, 0, to=2**63),
    "problem.nodes.usages has 1 entries": changed("nodes", "usages", to=[[8, 4]]),
    "problem.nodes.usages[2] has 1 entries": changed("nodes", "usages", 2, to=[5]),
    "problem.nodes.usages[0][1] is -4": changed("nodes", "usages", 0, 1, to=-4),
    "problem.nodes.intervals[0] has 3 entries": changed("nodes", "intervals", 0, to=[0, 1, 2]),
    "problem.edges.nodes[1] names node 3": changed("edges", "nodes", 1, to=[1, 3]),
    "problem.edges.costs[0] has 1 entries, but needs 6": changed("edges", "costs", 0, to=[0]),
    "problem.usage_limit is -1": changed("usage_limit", to=-1),
    "problem.usage_limit must be a whole number": changed("usage_limit", to="10"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_input_names_its_field(solve, message):
    status, out, error = solve(BAD_FILES[message])
    assert (status, out) == (2, "") and message in error


@pytest.mark.parametrize("seconds", ["0", "-1", "inf", "nan"])
def test_the_time_limit_must_be_positive_and_finite(solve, seconds):
    status, out, error = solve(TEXT.encode(), f"--time-limit={seconds}")
    assert (status, out) == (2, "") and "--time-limit" in error


def test_a_missing_file_is_named(command, tmp_path):
    status, _, error = command("solve", "strategies", tmp_path / "absent.json")
    assert status == 2 and "absent.json" in error
