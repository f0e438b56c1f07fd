"""The things that an English caption names: the heads of its noun phrases.

Captions are short and plain, so no parser is used. Function words end a phrase, and WordNet's
counts, with agreement in number, tell "a man stands" from "a banana stand".
"""

import itertools
from collections.abc import Iterator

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


class NounFinder:
    """Gives lemmas, with the words of a compound kept together: "teddy bear", "hot dog"."""

    def __init__(self, wordnet: WordNet) -> None:
        self._wordnet = wordnet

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

    def _is_verb(self, word: str, before: str, phrase: list[str], after: str) -> bool:
        """Whether `word` is a verb, after a `phrase` that itself came after the word `before`."""
        if self._count(word, "v") < 0 or self._compound([*phrase[-1:], word]):
            return False
        noun, uses = self._wordnet.lemma(word, "n")
        inflected = word.endswith(("ing", "ed")) and self._count(word, "v") >= uses
        inflected &= any(self._count(word[:-n] + e, "v") >= 0 for n in (2, 3, 4) for e in ("", "e"))
        inflected &= len(word) > 4 or not noun
        if not phrase or self._is_adjective(phrase[-1]):
            if before in _DETERMINERS or phrase:
                return False
            infinitive = before == "to" and word == noun and self._count(word, "v") > uses
            return inflected or infinitive or not noun or after in _DETERMINERS - {"'s"}
        if inflected or not noun:
            return True
        plural = self._wordnet.lemma(phrase[-1], "n")[0] not in (phrase[-1], "")
        if plural:
            return word == noun and self._count(word, "v") > uses
        one = before in ("a", "an", "one", "another")
        return word != noun and (one or after in _DETERMINERS or self._count(word, "v") > 8 * uses)

    def _is_adjective(self, word: str) -> bool:
        return max(self._count(word, "a"), self._count(word, "r")) > 2 * self._count(word, "n") + 1

    def _compound(self, parts: list[str]) -> str:
        """The lemma of several words that WordNet has as one noun, open or closed."""
        if len(parts) > 1 and parts[0] not in _DESCRIPTIVE and all(map(self._is_known, parts)):
            for joint in ("_", "", "-"):
                start = joint.join([*parts[:-1], ""])
                if not self._wordnet.starts_a_noun(start + parts[-1][0]):
                    continue
                if (lemma := self._wordnet.lemma(start + parts[-1], "n")[0]).startswith(start):
                    return " ".join([*parts[:-1], lemma.removeprefix(start)])
        return ""

    def _is_known(self, word: str) -> bool:
        return any(self._count(word, part) >= 0 for part in "nvar")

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
            name = self._wordnet.lemma(last, "n")[0]
        if not name or (after == "of" and name in _PARTITIVE):
            return ""
        return name if self._wordnet.is_thing(name.split()[-1]) else ""
