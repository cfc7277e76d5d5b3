"""Judges answers to `meshplan solve strategies`, with none of the solver's code."""

from collections import Counter
from itertools import accumulate


def cost_of(problem, strategies):
    """The cost, or None if the strategies do not fit."""
    nodes, edges = problem["nodes"], problem["edges"]
    cost, changes = 0, Counter()
    columns = nodes["intervals"], nodes["costs"], nodes["usages"], strategies
    for (begin, end), costs, usages, strategy in zip(*columns, strict=True):
        assert 0 <= strategy < len(costs)
        cost += costs[strategy]
        if begin < end:
            changes[begin] += usages[strategy]
            changes[end] -= usages[strategy]
    for (u, v), costs in zip(edges["nodes"], edges["costs"], strict=True):
        cost += costs[strategies[u] * len(nodes["costs"][v]) + strategies[v]]
    peak = max(accumulate((changes[time] for time in sorted(changes)), initial=0))
    limit = problem.get("usage_limit")
    return cost if limit is None or peak <= limit else None
