"""``make bench``: every measurement of speed and size, on both databases."""

from benchmarks import against_peers, at_scale, integrations, runs, slow_paths
from benchmarks.arena import BACKENDS, databases, print_table
from benchmarks.chart import draw
from benchmarks.contenders import Floor, Ours, OursAsync
from benchmarks.peers import PEERS
from harness.shared import ROOT

CHART = ROOT / "docs/speed.svg"


def against_the_best(seconds: dict[str, float]) -> tuple[float, str]:
    """Each peer meets the store of its own kind, async or not. The best is the one that comes off best."""
    ours = {False: seconds.get(Ours.name), True: seconds.get(OursAsync.name) or seconds[Ours.name]}
    return min((seconds[peer.name] / ours[peer.is_async], peer.name) for peer in PEERS if peer.name in seconds)


def measure(backend: str) -> dict[str, float]:
    with databases(backend) as new_target:
        timings = against_peers.everyday(new_target) | {"import and open": against_peers.starting(new_target)}
        names, best = list(timings["append"]), {work: against_the_best(found) for work, found in timings.items()}
        rows = [
            [
                work,
                *(f"{found[name] * 1e3:.2f}" if name in found else "" for name in names),
                "{:.2f}× {}".format(*best[work]),
            ]
            for work, found in timings.items()
        ]
        print_table(f"{backend}: milliseconds", ["", *names, "against the best"], rows)

        runs.report(backend, steps := runs.measure(new_target))
        slow_paths.report(backend, new_target)

        ratios = {"one append / the bare driver's": timings["append"][Ours.name] / timings["append"][Floor.name]}
        for part in (at_scale.long_conversation, at_scale.size_on_disk, at_scale.ten_times_the_data):
            ratios |= part(new_target)
        ratios |= at_scale.large_database(new_target)
        print_table(f"{backend}: ratios", ["", ""], [[name, f"{ratio:,.2f}"] for name, ratio in ratios.items()])
    warm = {work: runs.against(seconds, OursAsync, holds_a_budget=False) for work, seconds in steps.items()}
    return warm | {work: ratio for work, (ratio, _) in best.items()}


if __name__ == "__main__":
    draw({backend: measure(backend) for backend in BACKENDS}, CHART)
    integrations.report(list(integrations.FRAMEWORKS))
