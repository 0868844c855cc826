"""Format numbers to a given precision, or to that of their error."""

import math


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, without an exponent from 1 to 1e9."""
    if 10**digits - 0.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def format_exponential(log_value: float, digits: int = 4) -> str:
    """Format exp(`log_value`), also beyond the range of floating point."""
    if abs(log_value) < 700 or not math.isfinite(log_value):
        return format_number(math.exp(log_value), digits)
    exponent, fraction = divmod(log_value / math.log(10), 1)
    # Each digit of the exponent costs the mantissa one digit of precision.
    digit_count = max(1, min(digits, 14 - len(f"{abs(exponent):.0f}")))
    mantissa, _, carry = f"{10**fraction:.{digit_count - 1}e}".partition("e")
    return f"{mantissa}e{int(exponent) + int(carry):+d}"


def format_rounded(value: float, scale: float) -> str:
    """Round `value` to the second significant digit of `scale`."""
    if not (math.isfinite(value) and 0 < scale < math.inf):
        return f"{value:.10g}"
    last_exponent = _get_decimal_exponent(scale) - 1
    first_exponent = _get_decimal_exponent(max(abs(value), scale))
    if -5 <= first_exponent < 12 and last_exponent < 5:
        return f"{value:z.{max(0, min(-last_exponent, 14 - first_exponent))}f}"
    return (
        f"{value:z.{min(max(_get_decimal_exponent(abs(value) or scale) - last_exponent, 0), 14)}e}"
    )


def format_with_error(value: float, se: float) -> str:
    """Format `value ± se` to the second significant digit of `se`; `value` alone if `se` is 0."""
    return (
        format_rounded(value, se)
        if se == 0
        else f"{format_rounded(value, se)} ± {format_rounded(se, se)}"
    )


def _get_decimal_exponent(positive: float) -> int:
    return int(f"{positive:.1e}".partition("e")[2])
