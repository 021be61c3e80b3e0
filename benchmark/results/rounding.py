"""One way to round a score. Halves go away from zero, as in a spreadsheet, so exports agree with pages."""

from decimal import ROUND_HALF_UP, Decimal


def rounded(value: float, places: int = 1, sign: str = "") -> str:
    # 43.85 is stored as 43.8499..., and its last digits depend on the order of a sum.
    exact = Decimal(f"{value:.9f}").quantize(Decimal(10) ** -places, ROUND_HALF_UP)
    return f"{exact + 0:{sign}f}"


def signed(value: float) -> str:
    return rounded(value, sign="+")


def interval_end(value: float, sign: str = "") -> str:
    """Its side of zero decides a verdict, so it gets more places rather than be shown as 0.0."""
    return rounded(value, next((places for places in (1, 2, 3) if float(rounded(value, places))), 1), sign)
