"""The examples in the README and the manual."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from ovwsod_jax import cli, settings
from ovwsod_jax.data.sources import read_dataset
from tests.support import flags

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MORE = [ROOT / "docs/serving.md", ROOT / "docs/own-photographs.md"]


def examples(page):
    """Each Python block, and the arguments of each `ovwsod` line, in their order."""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            yield text
        for line in re.findall(r"^ovwsod (.*)", text.replace("\\\n", ""), re.M):
            yield shlex.split(line, comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links_are_valid(page, monkeypatch):
    def load(args, overrides):
        if "config" in args:
            settings.load(args.config, overrides)

    for name in ("_run", "_use"):
        monkeypatch.setattr(cli, name, load)
    assert all(cli.main(each) == 0 for each in examples(page) if isinstance(each, list))
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.integration
def test_the_examples_run(tiny, tiny_codet, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in dict(tags="train/14", boxes="boxes/10", captions="captions/14").items():
        file = read_dataset(f"scenes://{source}", cache).source
        shutil.copytree(file.parent / "images", "images", dirs_exist_ok=True)
        shutil.copy(file, name + file.suffix)
    for record in read_dataset("tags.csv", cache).records:
        (folder := Path("photos", record.tags[0])).mkdir(parents=True, exist_ok=True)
        shutil.copy(record.path, folder)
    Path("new_photos").mkdir()
    for name in ("a", "b"):
        shutil.copy("images/train00000.jpg", f"new_photos/{name}.jpg")
    brief = {"data.eval": "", "train.steps": 2}
    words = {"concepts.names": "ball,flower,star,tile,wedge", "train.box_share": 0}
    small = {
        "--config=dance_small": tiny | brief,
        "--config=codet_small": tiny_codet | brief | words,
    }
    ran = 0
    for example in (*examples(PAGES[0]), *(each for page in MORE for each in examples(page))):
        if isinstance(example, str):
            exec(example, {})
        else:
            own = small.get(example[0], {})
            own = {name: own[name] for name in own if name not in ("data.train", "data.captions")}
            assert cli.main([*example, *flags(own)]) == 0
        ran += 1
    assert ran >= 10 and Path("a.boxes.jpg").is_file()
