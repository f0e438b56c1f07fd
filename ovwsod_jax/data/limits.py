"""The most that an input may hold. docs/data.md states them."""

from ovwsod_jax.errors import UserError

MOST = {"pixels": 256_000_000, "proposals": 100_000, "objects": 10_000, "classes": 25_000}


def check(count: int, what: str, where: object) -> None:
    if count > MOST[what]:
        raise UserError(f"{where} has {count:,} {what}; the limit is {MOST[what]:,}")
