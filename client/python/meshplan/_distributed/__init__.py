"""The ranks of a job: their devices, their process groups, and how they fail together."""
