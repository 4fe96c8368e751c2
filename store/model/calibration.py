"""What a provider's own counts have shown about our estimate."""

import msgspec

_PRIOR_WEIGHT, _MOST_WEIGHT = 300, 20_000
_LONG_REQUEST = 1_500
_BELIEVABLE_RATES = 0.4, 3.5


class Calibration(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """Corrects our estimates by what the provider counted.

    The provider counted ``reported`` tokens for a request that we estimated at ``estimate``. For another request, each
    estimated token more or fewer changes the count by ``rate``.
    """

    estimate: int = 0
    reported: int = 0
    rate: float = 1.0
    weight: int = _PRIOR_WEIGHT
    """How many tokens of evidence the rate rests on."""

    def count(self, estimate: int) -> int:
        """What the provider will probably count for a request of this ``estimate``."""
        (counted, per), rate = self._least_rate(), round(self.rate * 1000)
        # Whole numbers, rounded up, so that `room` and this never disagree by a token.
        return max(self.reported - rate * (self.estimate - estimate) // 1000, -(-estimate * counted // per))

    def room(self, budget: int) -> int:
        """The largest estimate whose `count` is within ``budget``. It is negative if there is none."""
        (counted, per), rate = self._least_rate(), round(self.rate * 1000)
        return min(self.estimate + (budget - self.reported) * 1000 // rate, budget * per // counted)

    def _least_rate(self) -> tuple[int, int]:
        """The lowest rate to apply, as a fraction.

        If we overestimated badly, as for a file, the correction must not bring a smaller request down to nearly
        nothing.
        """
        is_lower = self.reported < self.rate * self.estimate
        return (self.reported, self.estimate) if is_lower else (round(self.rate * 1000), 1000)

    def after(self, estimate: int, reported: int) -> "Calibration":
        """Learn from one more request.

        The rate comes from how two requests differ, since their shared costs cancel out.
        """
        change, counted = estimate - self.estimate, reported - self.reported
        weight: float = abs(change)
        if not self.estimate:  # Trust a short first request less, since its surplus is mostly a fixed cost.
            weight *= estimate**2 / (estimate**2 + _LONG_REQUEST**2)
        # An implausible rate comes from a file that we could not measure, and says nothing about text.
        if not change or not _BELIEVABLE_RATES[0] <= counted / change <= _BELIEVABLE_RATES[1]:
            return Calibration(estimate, reported, self.rate, self.weight)
        rate = (self.rate * self.weight + counted / change * weight) / (self.weight + weight)
        return Calibration(estimate, reported, round(rate, 3), min(_MOST_WEIGHT, round(self.weight + weight)))
