"""Compares what the manual shows with what its code prints."""

import re
from decimal import Decimal

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?")

# A seed fixes a result on one machine. On another, rounding can send a Markov chain down another path, so a figure may
# move by its Monte Carlo error. An estimate of that error comes from a few replicates, and is itself far noisier.
TOLERANCE = 0.02
ERROR_FACTOR = 3


def parts(text):
    """The words, with a # for each number, and the numbers as they were written."""
    return " ".join(NUMBER.sub("#", text.replace("#", "")).split()), NUMBER.findall(text)


def is_close(printed, shown, is_error):
    """Within the tolerance, or one unit of the last decimal that is shown."""
    printed, shown = (Decimal(number.replace(",", "")) for number in (printed, shown))
    if is_error:
        return shown / ERROR_FACTOR <= printed <= shown * ERROR_FACTOR
    exponent = shown.as_tuple().exponent
    is_count = shown == shown.to_integral_value() and exponent >= -1  # such as 6, or 6.0
    return abs(printed - shown) <= max(TOLERANCE * abs(float(shown)), 0 if is_count else Decimal(10) ** exponent)


def shows(printed, shown, whole=False):
    """Whether some stretch of `printed`, or the `whole` of it, has the words of `shown` and nearly its figures."""
    (text, numbers), (wanted, figures) = parts(printed), parts(shown)
    if whole and text != wanted:
        return False
    errors = [before.endswith("+/- ") for before in wanted.split("#")]
    starts = (text.count("#", 0, match.start()) for match in re.finditer(f"(?={re.escape(wanted)})", text))
    return any(all(map(is_close, numbers[start:], figures, errors)) for start in starts)
