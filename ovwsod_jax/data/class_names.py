"""The classes of the public benchmarks, and reading a user's list of them."""

from pathlib import Path

from ovwsod_jax.data import coco
from ovwsod_jax.data.records import read_text, tidy
from ovwsod_jax.errors import UserError


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.replace("_", " ") for name in text.split())


VOC = _names(
    """aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike
    person pottedplant sheep sofa train tvmonitor"""
)
COCO = _names(
    """person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant
    stop_sign parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe
    backpack umbrella handbag tie suitcase frisbee skis snowboard sports_ball kite baseball_bat
    baseball_glove skateboard surfboard tennis_racket bottle wine_glass cup fork knife spoon bowl
    banana apple sandwich orange broccoli carrot hot_dog pizza donut cake chair couch
    potted_plant bed dining_table toilet tv laptop mouse remote keyboard cell_phone microwave
    oven toaster sink refrigerator book clock vase scissors teddy_bear hair_drier toothbrush"""
)
OVCOCO_BASE = _names(
    """person bicycle car motorcycle train truck boat bench bird horse sheep bear zebra giraffe
    backpack handbag suitcase frisbee skis kite surfboard bottle fork spoon bowl banana apple
    sandwich orange broccoli carrot pizza donut chair bed toilet tv laptop mouse remote microwave
    oven toaster refrigerator book clock vase toothbrush"""
)
OVCOCO_NOVEL = _names(
    """airplane bus cat dog cow elephant umbrella tie snowboard skateboard cup knife cake couch
    keyboard sink scissors"""
)


def read(path: Path) -> tuple[str, ...]:
    """The categories of a COCO or LVIS file, or one name from each line of a text."""
    if path.suffix.lower() == ".json":
        return coco.parse(coco.read_json(path) | {"images": [], "annotations": []}, path)[1]
    names = tuple(filter(None, map(tidy, read_text(path).splitlines())))
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path} lists {twice[0]} twice")
    return names


def of_checkpoint(count: int, given: Path | None, *usual: tuple[str, ...]) -> tuple[str, ...]:
    """Names for a checkpoint's classes: the user's, a `usual` list of that length, or numbers."""
    if given:
        if len(names := read(given)) != count:
            raise UserError(f"{given} names {len(names)} classes, but the checkpoint has {count}")
        return names
    numbers = tuple(f"class {i}" for i in range(count))
    return next((names for names in usual if len(names) == count), numbers)
