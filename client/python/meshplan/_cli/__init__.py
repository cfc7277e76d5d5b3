"""The `meshplan` command."""

# Its exit statuses, which are those of meshplan-solve too.
FAILED, BAD_INPUT, INFEASIBLE, INTERRUPTED = 1, 2, 3, 130
