"""`meshplan solve chain`."""

import json

import pytest

from tests.examples import DATA, EXAMPLES

CHAIN = json.loads((EXAMPLES / "chain.json").read_text())
CHAINS = DATA / "chains.json"


@pytest.fixture
def solve(command, tmp_path):
    def run(fields, *flags, encoding="utf-8"):
        (tmp_path / "chain.json").write_text(json.dumps(fields), encoding)
        return command("solve", "chain", tmp_path / "chain.json", *flags)

    return run


@pytest.mark.skipif(not CHAINS.exists(), reason="there is no chains.json in MESHPLAN_DATA")
def test_solved_chains_get_their_optimum_and_smallest_budget(solve):
    for chain in json.loads(CHAINS.read_text()):
        status, out, _ = solve(chain, "--json")
        assert (status, json.loads(out).get("time")) == (3 * (chain["time"] is None), chain["time"])
        assert json.loads(solve(chain | {"budget": 0}, "--json")[1]) == {
            "min_budget": chain["min_budget"]
        }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_prints_the_time_and_the_sequence(solve, encoding):
    # All fits in 22. In 12 only one stage's activations do, so the first two run twice.
    sequence = "CF_0 CF_1 Fe_2 L B_2 Fe_1 B_1 Fe_0 B_0"
    assert solve(CHAIN, encoding=encoding) == (0, f"time 21\n{sequence}\n", "")
    assert json.loads(solve(CHAIN | {"budget": 22.0}, "--json")[1])["time"] == 18


def test_a_chain_in_bytes_is_solved_down_to_its_exact_smallest_budget(solve):
    sizes = {name: [size * 10**9 + 1 for size in CHAIN[name]] for name in ("x", "xbar")}
    status, out, error = solve(CHAIN | sizes, "--json")
    least = json.loads(out)["min_budget"]
    assert status == 3 and f"the smallest budget that fits is {least}" in error
    assert solve(CHAIN | sizes | {"budget": least})[0] == 0
    assert solve(CHAIN | sizes | {"budget": least - 1})[0] == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([CHAIN], "it must be one JSON object"),
        ({"budget": 1}, "ftime is missing"),
        (CHAIN | {"btmp": [0]}, "btmp has 1 entries, but needs 4 since ftime has 3"),
        (CHAIN | {"x": [1, 1, -1, 1]}, "x[2] is -1, but must be a number from 0"),
        (CHAIN | {"x": [1, 1, 1.5, 1]}, "x[2] is 1.5, but must be a whole number"),
        (CHAIN | {"x": [1, 1, 2**60, 1]}, "x[2] is 1152921504606846976, but must be from 0"),
        (CHAIN | {"ftime": [1, float("nan"), 1]}, "ftime[1] is NaN"),
        (CHAIN | {"budget": "16"}, 'budget is "16", but must be a number'),
        (CHAIN | {"ftime": [1] * 1001}, "ftime has 1001 entries, but the limit is 1000"),
    ],
)
def test_bad_input_names_its_field(solve, fields, message):
    status, out, error = solve(fields)
    assert (status, out) == (2, "") and message in error
