"""The ratio of two paired series of measurements, with its measured noise."""

import math
import statistics
from typing import NamedTuple


class Ratio(NamedTuple):
    """The median of the pairs' ratios, and an interval that holds it with 95% confidence.

    The interval is the sign test's, so it assumes nothing about the noise. With fewer than six
    pairs no interval reaches 95%, and it is their whole range.
    """

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, numerators, denominators):
        ratios = sorted(a / b for a, b in zip(numerators, denominators, strict=True))
        count, dropped, tail = len(ratios), 0, 1
        while 40 * (tail := tail + math.comb(count, dropped + 1)) <= 2**count:
            dropped += 1
        return cls(statistics.median(ratios), ratios[dropped], ratios[-1 - dropped])

    def __format__(self, spec):
        spec = spec or ".2f"
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"
