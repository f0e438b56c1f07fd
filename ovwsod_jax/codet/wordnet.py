"""What WordNet knows about a word, through NLTK's reader."""

import bisect
import functools
import io
import warnings
from pathlib import Path
from typing import Any

from ovwsod_jax.codet.words import singulars
from ovwsod_jax.errors import UserError

DEBIAN = Path("/usr/share/wordnet")

_ACCEPTED = ("object", "food")
_BLOCKED = ("entity", "location", "photo", "photograph", "picture", "system", "land", "structure")
_TOPICS = 45


class WordNet:
    """WordNet 3 from `folder`, or else from Debian's package or NLTK's download."""

    def __init__(self, folder: str = "") -> None:
        self._reader = _open(folder)
        self._accepted, self._blocked = (
            {synset for name in names for synset in self._reader.synsets(name)}
            for names in (_ACCEPTED, _BLOCKED)
        )
        self._nouns = sorted(self._reader.all_lemma_names("n"))
        self.lemma = functools.lru_cache(1 << 19)(self._lemma)
        self.letters_after = functools.lru_cache(1 << 17)(self._letters_after)
        self.is_thing = functools.cache(self._is_thing)

    def _letters_after(self, start: str) -> set[str]:
        """Those that come next in the nouns that begin with `start`."""
        first, end = (bisect.bisect(self._nouns, start + last) for last in ("", "~"))
        return {noun[len(start)] for noun in self._nouns[first:end]}

    def _lemma(self, word: str, part: str) -> tuple[str, int]:
        """The commonest base form as this part of speech, and its count; or ("", -1)."""
        forms = singulars(word)[::-1] if part == "n" else ()
        counts = {
            form: sum(lemma.count() for lemma in lemmas)
            for form in (*forms, self._reader.morphy(word, part))
            if form and (lemmas := self._reader.lemmas(form, part))
        }
        return max(counts.items(), key=lambda item: item[1], default=("", -1))

    def _is_thing(self, word: str) -> bool:
        """The authors' test: one of its first two senses is a kind of object or food."""
        for synset in self._reader.synsets(word)[:2]:
            while synset and synset not in self._blocked:
                if synset in self._accepted:
                    return True
                # NLTK gives several hypernyms in no fixed order.
                synset = min(synset.hypernyms(), key=lambda each: each.offset(), default=None)
        return False


def _open(folder: str) -> Any:
    import nltk
    from nltk.corpus.reader.wordnet import WordNetCorpusReader, WordNetError

    class Reader(WordNetCorpusReader):
        """Debian ships neither the names of the topics nor the sense index; neither is needed."""

        def open(self, file: str) -> Any:
            if file == "lexnames":
                return io.StringIO("".join(f"{i} topic 0\n" for i in range(_TOPICS)))
            return super().open(file)

        def map_wn(self, version: str = "wordnet") -> None:
            return None

        @functools.cached_property
        def _counts(self) -> dict[str, int]:
            with self.open("cntlist.rev") as file:
                return {key: int(count) for key, _, count in map(str.split, file)}

        def lemma_count(self, lemma: Any) -> int:
            """NLTK searches the file for each, which takes most of the time."""
            return self._counts.get(lemma.key(), 0)

    root: Any = folder or (str(DEBIAN) if (DEBIAN / "index.noun").is_file() else None)
    if root:
        nltk.data.path.append(root)  # NLTK reads only below these paths.
    try:
        with warnings.catch_warnings(action="ignore"):  # Of the missing other languages.
            return Reader(root or nltk.data.find("corpora/wordnet.zip/wordnet/"), None)
    except (LookupError, OSError, ValueError, WordNetError) as error:
        raise UserError(
            f"{folder} does not hold WordNet's files, such as index.noun and data.noun"
            if folder
            else "finding concepts in captions needs WordNet: run `apt install wordnet-base` or "
            "`python -m nltk.downloader wordnet`, set concepts.wordnet_folder, or list your own "
            "in concepts.names"
        ) from error
