import json
import zipfile

import pytest

from ovwsod_jax import settings
from ovwsod_jax.codet import concepts, wordnet
from ovwsod_jax.codet.nouns import NounFinder
from ovwsod_jax.codet.words import NameFinder
from ovwsod_jax.data.class_names import OVCOCO_NOVEL
from ovwsod_jax.data.records import Dataset, Record
from ovwsod_jax.errors import UserError

needs_wordnet = pytest.mark.skipif(
    not wordnet.DEBIAN.is_dir(), reason="Debian's wordnet-base is not installed"
)


@pytest.fixture(scope="module")
def nouns():
    return NounFinder(wordnet.WordNet())


@pytest.fixture
def index(tmp_path):
    def index(captions, **overrides):
        config = settings.load("codet_small", {f"concepts.{k}": v for k, v in overrides.items()})
        records = [Record(str(i), None, (1, 1), "", captions=(c,)) for i, c in enumerate(captions)]
        return concepts.index(Dataset(tmp_path, tuple(records)), config.concepts, [tmp_path])

    return index


@needs_wordnet
@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("Two Teddy Bears eat hot dogs.", ["teddy bear", "hot dog"]),
        ("A black cat sitting on top of a kitchen sink", ["cat", "kitchen sink"]),
        ("a man stands by some knives and a pair of scissors", ["man", "knife", "scissors"]),
        ("People holding umbrellas near the buses", ["person", "umbrella", "bus"]),
        ("a woman\u2019s dog, holding a remote", ["woman", "dog", "remote"]),
        ("A black and white photo of happiness in a blorptex", []),
        ("", []),
    ],
)
def test_nouns(nouns, caption, expected):
    assert list(nouns(caption)) == expected


@needs_wordnet
def test_the_novel_classes_are_found_in_real_captions(nouns, real_data):
    files = (real_data / "coco/annotations").glob("captions_*.json")
    rows = [row for file in files for row in json.loads(file.read_text())["annotations"]]
    assert {name for row in rows for name in nouns(row["caption"])} >= set(OVCOCO_NOVEL)


@needs_wordnet
def test_rare_concepts_go_and_spellings_merge(index):
    captions = ["a surfboard", "two surf boards", "a surfboard and a dog", "a cat", "dogs"]
    found = index(captions, min_mentions="2")
    assert found.categories == ("dog", "surfboard")
    assert [r.id for r in found.records] == ["0", "1", "2", "4"]
    assert found.records[2].mentions == ("surfboard", "dog")
    with pytest.raises(UserError, match=r"named 9 times \(concepts\.min_mentions\)"):
        index(captions, min_mentions="9")


@needs_wordnet
def test_where_wordnet_comes_from(tmp_path, monkeypatch):
    import nltk

    debian = wordnet.DEBIAN
    monkeypatch.setattr(wordnet, "DEBIAN", tmp_path / "absent")
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    with pytest.raises(UserError, match="apt install wordnet-base"):
        wordnet.WordNet()
    with pytest.raises(UserError, match="does not hold WordNet's files"):
        wordnet.WordNet(str(tmp_path))
    (tmp_path / "corpora").mkdir()
    with zipfile.ZipFile(tmp_path / "corpora/wordnet.zip", "w") as archive:
        for file in debian.glob("*.*"):
            archive.write(file, f"wordnet/{file.name}")
    assert wordnet.WordNet().is_thing("zebra")
    assert not wordnet.WordNet(str(debian)).is_thing("idea")


def test_listed_names():
    find = NameFinder(["dog", "Hot Dog", "skis", "knife", "person", "t-shirt", "can", "café"])
    assert list(find("Hot dogs, DOGS and people's knives")) == ["Hot Dog", "dog", "person", "knife"]
    assert list(find("a ski, skis, a T shirt, the Café")) == ["skis", "t-shirt", "café"]
    assert list(find("dogma, skies and canes")) == []


def test_a_list_needs_no_wordnet(index, tmp_path, monkeypatch):
    monkeypatch.delattr(concepts, "WordNet")
    (tmp_path / "list.txt").write_bytes("\ufeffzorp\r\n\r\n Blee \r\nZorp\r\nunused".encode())
    found = index(["two zorps", "nothing", "a blee"], file=str(tmp_path / "list.txt"))
    assert (found.categories, found.classes) == (("zorp", "Blee", "unused"), ("zorp", "Blee"))
    with pytest.raises(UserError, match="mentions a listed concept"):
        index(["nothing"], names="zorp")
