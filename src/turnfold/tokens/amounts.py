"""Numbers of tokens as people type them."""

import re

from turnfold.errors import InvalidInput

_AMOUNT = re.compile(r"(\d{1,3}(?:[,_ ]\d{3})+|\d{1,12})|(\d{1,9}(?:\.\d{1,3})?) ?([km])")


def parse_size(budget: object, window: object) -> tuple[int, int, bool]:
    """A budget and a window, each 0 if it is not given, and whether the budget is "auto"."""
    auto = isinstance(budget, str) and budget.strip().lower() == "auto"
    if budget is not None and window is not None and not auto:
        raise InvalidInput("Give a budget or a window, not both.")
    tokens = 0 if budget is None or auto else parse_amount(budget)
    return tokens, 0 if window is None else parse_amount(window, "window", least=2), auto


def parse_amount(value: object, name: str = "budget", least: int = 1) -> int:
    """A number of tokens from 32000, "32000", "32k" or "32,000"."""
    amount = value
    if isinstance(value, str) and (match := _AMOUNT.fullmatch(value.strip().lower())):
        whole, number, unit = match.groups()
        scale = 1_000 if unit == "k" else 1_000_000
        amount = int(re.sub(r"\D", "", whole)) if whole else round(float(number) * scale)
    if isinstance(amount, bool) or not isinstance(amount, int) or not least <= amount <= 10**12:
        raise InvalidInput(f"{name} must be a number of tokens, as in 32000 or 32k, not {value!r}.")
    return amount
