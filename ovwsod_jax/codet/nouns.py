"""The things that an English caption names: the heads of its noun phrases.

Captions are short and plain, so no parser is used. Function words end a phrase, and WordNet's
counts, with agreement in number, tell "a man stands" from "a banana stand".
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ovwsod_jax.codet.wordnet import WordNet
from ovwsod_jax.codet.words import words

_DETERMINERS = frozenset(
    """a an the this these those some any no each every another other others several many few both
    all his her its their my our your 's one two three four five six seven eight nine ten""".split()
)
_FUNCTION_WORDS = _DETERMINERS | frozenset(
    """i you he she it we they me him us them that which who whom whose what where when while there
    here and or but nor so as if than then not very too also just only am is are was were be been
    being has have had having do does did will would could should may might must s t about above
    across after against along alongside among around at atop before behind below beneath beside
    besides between beyond by down during for from in inside into like near nearby next of off on
    onto out outside over past through throughout to together toward towards under underneath up
    upon with within without someone something itself""".split()
)
# "A black cat" is a cat, although WordNet also has a marten of that name.
_DESCRIPTIVE = frozenset(
    """black white red green blue yellow brown gray grey pink purple orange big small little large
    great tall short long old young""".split()
)
# Before "of" these only count or place the next thing: "a slice of pizza", "on top of a bed".
_PARTITIVE = frozenset(
    """top front back side middle edge end bottom piece slice bunch couple pair lot number kind type
    variety close view shot image set""".split()
)


class _Word(NamedTuple):
    """A word's lemma as a noun, if any, and its counts as a noun and a verb, or -1."""

    noun: str
    as_noun: int
    as_verb: int
    is_inflected: bool
    is_adjective: bool


class NounFinder:
    """Gives lemmas, with the words of a compound kept together: "teddy bear", "hot dog"."""

    def __init__(self, wordnet: WordNet) -> None:
        self._wordnet = wordnet
        # What depends on one word is worked out once.
        self._word, self._is_known = functools.cache(self._look_up), functools.cache(self._knows)

    def __call__(self, caption: str) -> Iterator[str]:
        before = ""
        phrase: list[str] = []
        for word, after in itertools.pairwise([*words(caption), ".", "."]):
            is_content = word.isalpha() and word not in _FUNCTION_WORDS
            if is_content and not self._is_verb(word, before, phrase, after):
                phrase.append(word)
                continue
            if phrase and (name := self._head(phrase, before, word)):
                yield name
            before, phrase = word, []

    def _count(self, word: str, part: str) -> int:
        return self._wordnet.lemma(word, part)[1]

    def _look_up(self, word: str) -> _Word:
        (noun, uses), verb = self._wordnet.lemma(word, "n"), self._count(word, "v")
        stems = (word[:-n] + e for n in (2, 3, 4) for e in ("", "e"))
        inflected = word.endswith(("ing", "ed")) and verb >= uses and (len(word) > 4 or not noun)
        inflected = inflected and any(self._count(stem, "v") >= 0 for stem in stems)
        describes = max(self._count(word, "a"), self._count(word, "r")) > 2 * uses + 1
        return _Word(noun, uses, verb, inflected, describes)

    def _knows(self, word: str) -> bool:
        return any(self._count(word, part) >= 0 for part in "nvar")

    def _is_verb(self, word: str, before: str, phrase: list[str], after: str) -> bool:
        """Whether `word` is a verb, after a `phrase` that itself came after the word `before`."""
        noun, uses, verb, inflected, _ = self._word(word)
        if verb < 0 or (phrase and self._compound([phrase[-1], word])):
            return False
        if not phrase or self._is_adjective(phrase[-1]):
            if before in _DETERMINERS or phrase:
                return False
            infinitive = before == "to" and word == noun and verb > uses
            return inflected or infinitive or not noun or (after in _DETERMINERS and after != "'s")
        if inflected or not noun:
            return True
        plural = self._word(phrase[-1]).noun not in (phrase[-1], "")
        if plural:
            return word == noun and verb > uses
        one = before in ("a", "an", "one", "another")
        return word != noun and (one or after in _DETERMINERS or verb > 8 * uses)

    def _is_adjective(self, word: str) -> bool:
        return self._word(word).is_adjective

    def _compound(self, parts: list[str]) -> str:
        """The lemma of several words that WordNet has as one noun, open or closed."""
        if len(parts) > 1 and parts[0] not in _DESCRIPTIVE:
            *first, last = parts
            for start in ("_".join(first) + "_", "".join(first), "-".join(first) + "-"):
                if last[0] in self._wordnet.letters_after(start) and all(
                    map(self._is_known, parts)
                ):
                    lemma, _ = self._wordnet.lemma(start + last, "n")
                    if lemma.startswith(start):
                        return " ".join([*first, lemma.removeprefix(start)])
        return ""

    def _head(self, phrase: list[str], before: str, after: str) -> str:
        # "A bus full of people", but "holding a remote".
        while (
            len(phrase) > 1 and self._is_adjective(phrase[-1]) and not self._compound(phrase[-2:])
        ):
            if self._is_adjective(phrase[-2]):
                break
            phrase = phrase[:-1]
        last = phrase[-1]
        name = self._compound(phrase[-3:]) or self._compound(phrase[-2:])
        if not name:
            describes = last in _DESCRIPTIVE and last != "orange"
            unattached = before not in _DETERMINERS or after in ("and", "or", ",")
            if describes or (self._is_adjective(last) and unattached):
                return ""
            name = self._word(last).noun
        if not name or (after == "of" and name in _PARTITIVE):
            return ""
        return name if self._wordnet.is_thing(name.split()[-1]) else ""
