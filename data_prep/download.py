"""Downloads and unpacks COCO, LVIS or PASCAL VOC where the shipped configs look for them.

    python -m data_prep.download coco2017 voc2007

If it stops, the same command continues. VOC2012's test images need an account with the challenge.
"""

import argparse
import http.client
import shutil
import tarfile
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from data_prep.common import one_line_errors
from ovwsod_jax.errors import UserError

_COCO = "http://images.cocodataset.org"
_LVIS = "https://dl.fbaipublicfiles.com/LVIS"
_VOC = "http://host.robots.ox.ac.uk/pascal/VOC"

# The server, the folder to unpack into, and the archives.
DATASETS = {
    f"coco{year}": (
        _COCO,
        "coco",
        (
            f"annotations/annotations_trainval{year}.zip",
            f"zips/val{year}.zip",
            f"zips/train{year}.zip",
        ),
    )
    for year in (2014, 2017)
} | {
    "voc2007": (
        _VOC,
        "",
        ("voc2007/VOCtrainval_06-Nov-2007.tar", "voc2007/VOCtest_06-Nov-2007.tar"),
    ),
    "voc2012": (_VOC, "", ("voc2012/VOCtrainval_11-May-2012.tar",)),
    "lvis": (_LVIS, "lvis", ("lvis_v1_val.json.zip", "lvis_v1_train.json.zip")),
}


def fetch(url: str, path: Path) -> None:
    """Appends to what is at `path` already, if the server can send the rest."""
    have = path.stat().st_size if path.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            have, coming = have if response.status == 206 else 0, response.length
            total = coming and have + coming
            with (
                path.open("ab" if have else "wb") as file,
                tqdm.wrapattr(file, "write", total, initial=have, desc=path.name) as counted,
            ):
                shutil.copyfileobj(response, counted)
        if total and path.stat().st_size < total:
            raise ConnectionError("the connection closed early")
    except (OSError, http.client.HTTPException) as error:
        if getattr(error, "code", None) != 416:  # That says that nothing is left to send.
            raise UserError(
                f"cannot download {url}: {error}. Run this again to continue"
            ) from error


def unpack(archive: Path, folder: Path) -> None:
    """No member can land outside `folder`. A damaged archive is deleted."""
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as members:
                members.extractall(folder)
        else:
            shutil.unpack_archive(archive, folder, "tar", filter="data")
    except (zipfile.BadZipFile, zlib.error, tarfile.TarError, shutil.ReadError) as error:
        archive.unlink()
        raise UserError(f"{archive.name} is damaged: {error}. Run this again") from error


def install(name: str, root: Path, mirror: str | None) -> None:
    server, folder, archives = DATASETS[name]
    (downloads := root / "downloads").mkdir(parents=True, exist_ok=True)
    for address in archives:
        archive = downloads / Path(address).name
        if not (done := archive.with_suffix(".done")).exists():
            fetch(f"{(mirror or server).rstrip('/')}/{address}", archive)
            unpack(archive, root / folder)
            done.touch()
        archive.unlink(missing_ok=True)
    print(f"{name} is in {root / (folder or 'VOCdevkit')}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="+", choices=DATASETS)
    parser.add_argument("--root", type=Path, default=Path("datasets"), help="(datasets)")
    parser.add_argument("--mirror", help="a server with the same paths as the official one")
    args = parser.parse_args(argv)
    with one_line_errors():
        for name in args.names:
            install(name, args.root, args.mirror)


if __name__ == "__main__":
    main()
