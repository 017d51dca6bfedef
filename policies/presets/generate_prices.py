#!/usr/bin/env python3
"""Prints prices.toml from the installed genai-prices package.

pip install --upgrade genai-prices && python3 generate_prices.py >prices.toml
"""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version

from genai_prices import types
from genai_prices.data import providers

# The makers of the models. Where two list one name, the earlier one's price is kept.
PROVIDERS = ["anthropic", "openai", "google", "deepseek", "x-ai", "moonshotai", "zai", "minimax", "mistral"]
# Names that the agent CLIs send, and that the source knows only by their beginning.
CLI_NAMES = ["gemini-3.1-pro-preview-customtools", "gemini-3.1-flash-lite-preview"]
NOW = datetime.now(UTC)


def names(clause: types.MatchLogic) -> Iterator[str]:
    """The names that a rule spells out. A name that only resembles one may cost ten times as much."""
    match clause:
        case types.ClauseOr(or_=clauses):
            for each in clauses:
                yield from names(each)
        case types.ClauseEquals(name) | types.ClauseStartsWith(name) | types.ClauseContains(name):
            yield name


def rates(prices: types.ModelPrice, input_tokens: int) -> list[float]:
    def rate(field: str, otherwise: float) -> float:
        price = getattr(prices, field, None)
        if isinstance(price, types.TieredPrices):
            price = next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base)
        return otherwise if price is None else float(price)

    uncached = rate("input_mtok", 0)
    written = rate("cache_write_mtok", uncached)
    return [
        uncached,
        rate("cache_read_mtok", uncached),
        written,
        rate("cache_write_1h_mtok", written),
        rate("output_mtok", 0),
    ]


def tiers(prices: types.ModelPrice) -> str:
    tiered = getattr(prices, "input_mtok", None)
    starts = [tier.start for tier in tiered.tiers] if isinstance(tiered, types.TieredPrices) else []
    return json.dumps([[start, rates(prices, start + 1)] for start in [0, *starts]])


def fields(model: types.ModelInfo) -> Iterator[str]:
    # Where the price depends on the time of day, a budget needs the dearest.
    by_hour = (model.get_prices(NOW.replace(hour=hour)) for hour in range(24))
    prices = max(by_hour, key=lambda prices: rates(prices, 1))
    if not all(rates(prices, 1)[place] for place in (0, -1)):
        return
    yield f"tiers = {tiers(prices)}"
    for variant in model.price_variants or []:
        if "fast" in variant.when.values():
            yield f"fast = {tiers(variant.prices)}"
            break
    if model.context_window:
        yield f"window = {model.context_window}"


def main() -> None:
    print(f"# Made by generate_prices.py on {NOW:%Y-%m-%d} from genai-prices {version('genai-prices')}.")
    print("# The prices are from https://github.com/pydantic/genai-prices, (c) Pydantic Services Inc., MIT licence.")
    print(
        "# A tier applies to a call with more input tokens than its first number. Its rates are US dollars for a million"
    )
    print("# tokens: uncached input, cached input, written to the cache, written to the cache for an hour, output.")
    taken: set[str] = set()
    for provider in sorted(
        (each for each in providers if each.id in PROVIDERS), key=lambda each: PROVIDERS.index(each.id)
    ):
        for model in provider.models:
            spelled = {
                name.lower()
                for name in [model.id, *names(model.match), *CLI_NAMES]
                if name[-1].isalnum() and "/" not in name
            }
            own = sorted(name for name in spelled - taken if provider.find_model(name) is model)
            if own and (row := list(fields(model))):
                taken.update(own)
                key = model.id.lower() if model.id.lower() in own else own[0]
                own.remove(key)
                aliases = [f"aliases = {json.dumps(own)}"] if own else []
                print(f"{json.dumps(key)} = {{ {', '.join(row + aliases)} }}")


if __name__ == "__main__":
    main()
