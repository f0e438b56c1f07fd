"""Captions as words, and finding a given list of names among them."""

import functools
import re
from collections.abc import Iterator, Sequence

_IRREGULAR = dict(
    people="person", children="child", mice="mouse", geese="goose", feet="foot", teeth="tooth"
)
_ENDINGS = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"))


def words(text: str) -> list[str]:
    """Lower-case words, with each punctuation mark and each 's as a word of its own."""
    return re.findall(r"'s\b|[^\W_]+|[^\w\s-]", text.casefold().replace("\u2019", "'"))


@functools.lru_cache(1 << 16)
def singulars(word: str) -> tuple[str, ...]:
    """The word, then what it could be the English plural of."""
    forms = [word, _IRREGULAR.get(word, word)]
    if not word.endswith("ss"):
        forms += [word.removesuffix(end) + stem for end, stem in _ENDINGS if word.endswith(end)]
    # "skies" and "canes" are no plurals of "ski" and "can": only a hiss or an o takes "es".
    if word.endswith("es") and not word[:-2].endswith(("s", "x", "z", "ch", "sh", "o")):
        forms.remove(word[:-2])
    return tuple(dict.fromkeys(forms))


class NameFinder:
    """Finds names and their plurals, in any case. Where two overlap, the longer one wins."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = {tuple(words(name)): name for name in reversed(names)}
        self._longest = max(map(len, self._names))

    def __call__(self, caption: str) -> Iterator[str]:
        rest = words(caption)
        while rest:
            length, name = next(self._starting(rest), (1, None))
            del rest[:length]
            if name:
                yield name

    def _starting(self, rest: list[str]) -> Iterator[tuple[int, str]]:
        for length in range(min(self._longest, len(rest)), 0, -1):
            for form in singulars(rest[length - 1]):
                if name := self._names.get((*rest[: length - 1], form)):
                    yield length, name
