"""Lets the targets take turns, and turns their figures into comparisons."""

import statistics

from .messages import Failure


def measure(row, runners, seconds, rounds):
    """Each target's median figures by unit, and the faults of those that failed.

    Taking turns spreads a machine's slow moments over all the targets. One more round comes
    first and is not counted, for the sake of caches and just-in-time compilers.
    """
    samples = {target: [] for target in runners}
    faults = {}
    for _ in range(1 + rounds):
        for target in list(samples):
            try:
                samples[target].append(runners[target](row, seconds))
            except (Failure, OSError) as fault:
                faults[target] = str(fault)
                del samples[target]
    medians = {
        target: {unit: statistics.median(each[unit] for each in counted) for unit in warm_up}
        for target, (warm_up, *counted) in samples.items()
    }
    return medians, faults


def compare(comparison, row, medians):
    """The comparison's lines for a row. A ratio above 1 favours mqproxy, for delays as well."""
    measured = [target for target in comparison.targets if target in medians]
    for unit in medians[measured[0]] if measured else ():
        figures = {target.name: medians[target][unit] for target in measured}
        ratio = None
        if len(measured) == len(comparison.targets):
            ours, *theirs = figures.values()
            ratio = ours / max(theirs) if unit == "/s" else min(theirs) / ours
        goal = comparison.goals.get(row)
        yield {"row": row, "unit": unit, "figures": figures, "ratio": ratio, "goal": goal}
