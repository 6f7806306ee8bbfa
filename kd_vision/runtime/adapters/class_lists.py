"""Chooses the class names of a third-party detector: the user's, the file's, or COCO's."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kd_vision.utils.errors import UserError

ClassNameSource = Sequence[str] | str | Path | None  # the names, or a text file with one per line
UNUSED_NAME = "_"  # marks a class id that is not reported
NAME_FILE_SUFFIXES = (".txt", ".names")
# By category id, of which 11 have no annotations.
COCO_CATEGORIES = (  # noqa: SIM905
    "_,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,_,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,_,"
    "backpack,umbrella,_,_,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,"
    "baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,_,wine glass,cup,fork,"
    "knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,"
    "couch,potted plant,bed,_,dining table,_,_,toilet,_,tv,laptop,mouse,remote,keyboard,cell phone,"
    "microwave,oven,toaster,sink,refrigerator,_,book,clock,vase,scissors,teddy bear,hair drier,"
    "toothbrush"
).split(",")
COCO_CLASSES = [name for name in COCO_CATEGORIES if name != UNUSED_NAME]
COCO_NAMES_BY_COUNT = {len(names): names for names in (COCO_CLASSES, COCO_CATEGORIES)}
NAMES_OPTION = "--class-names (for a teacher, --teacher-class-names; in the node, class_names)"


def read_class_names(source: ClassNameSource) -> list[str]:
    """A single item that ends in .txt or .names is a file."""
    items = [source] if isinstance(source, str | Path) else list(source or ())
    if len(items) != 1 or not str(items[0]).lower().endswith(NAME_FILE_SUFFIXES):
        return [str(item).strip() for item in items]
    path = Path(os.path.expanduser(items[0]))  # noqa: PTH111
    try:
        text = path.read_text("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the class names in {path} as UTF-8: {error}") from error
    if not text:
        raise UserError(f"{path} contains no class names")
    return [line.strip() for line in text.splitlines()]


def resolve_class_names(
    requested: Sequence[str], stored: Sequence[str], class_count: int | None
) -> list[str]:
    """Return a name per class id of the graph. It is empty for an unused id."""
    names = requested or (stored if any(stored) else COCO_NAMES_BY_COUNT.get(class_count or 0, []))
    names = ["" if name == UNUSED_NAME else name for name in names]
    if not any(names):
        raise UserError(
            f"it stores no names for its {class_count or 'unknown number of'} classes: "
            f"give them in the order of their ids with {NAMES_OPTION}"
        )
    if class_count and len(names) != class_count:
        raise UserError(
            f"it has {class_count} classes, but {len(names)} class names: give one per class id "
            f"with {NAMES_OPTION}, and {UNUSED_NAME} for an unused id"
        )
    name, count = Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise UserError(
            f"{count} of its classes have the name {name!r}: give distinct ones with {NAMES_OPTION}"
        )
    return names
