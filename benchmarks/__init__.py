"""Measurements, as ratios taken in one run. docs/benchmarks.md has the method and the results."""

from harness.offline import go_offline

go_offline()
