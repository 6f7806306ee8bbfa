import json
import math

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from support import write_coco, write_file

from kd_vision.data.sources import read_labeled, read_parts, read_val_sets
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.errors import UserError

PIXELS = np.full((100, 200, 3), 90, np.uint8)
BOX = [20, 10, 120, 60]
VOC = """<annotation><filename>a.JPG</filename><size><width>200</width><height>100</height></size>
<object><name> no </name><difficult>0</difficult>
  <part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
  <bndbox><xmin>21.0</xmin><ymin>11</ymin><xmax>120</xmax><ymax>60</ymax></bndbox>
</object></annotation>"""


def create_coco(root):
    return write_coco(root, {"a.JPG": (PIXELS, [(0, BOX, False)])}, ["no"])


def create_voc(root):
    write_file(root / "JPEGImages/a.JPG", PIXELS)
    write_file(root / "Annotations/a.xml", VOC)
    return root


def create_yolo(root, line="0 0.35 0.35 0.5 0.5\n\n"):
    write_file(root / "images/train/a.JPG", PIXELS)
    write_file(root / "labels/train/a.txt", line)
    return write_file(root / "data.yaml", "val: images/train\nnames: [no]\n")


def roboflow_polygon(root):
    write_file(root / "train/images/a.JPG", PIXELS)
    write_file(root / "train/labels/a.txt", "0 0.1 0.1 0.6 0.2 0.3 0.6")
    return write_file(root / "data.yaml", "valid: ..\\train\\images\nnames:\n  0: no\n")


def edit_json(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    return path


def label_studio_coco(root):
    def change(document):
        document["images"][0]["file_name"] = "C:\\Users\\me\\media\\upload\\1\\a.JPG"
        document["annotations"][0] |= {"bbox": [], "segmentation": [[20, 10, 120, 30, 50, 60]]}

    return edit_json(create_coco(root), change)


def cvat_coco(root):
    mask = {"iscrowd": 1, "segmentation": {"counts": [0]}, "attributes": {"occluded": False}}
    edit_json(create_coco(root), lambda document: document["annotations"][0].update(mask))
    (root / "annotations").mkdir()
    (root / "images/default").mkdir()
    (root / "images/a.JPG").rename(root / "images/default/a.JPG")
    return (root / "labels.json").rename(root / "annotations/instances_default.json")


def labelimg_voc(root):
    write_file(root / "a.JPG", PIXELS)
    write_file(root / "a.xml", VOC.replace("a.JPG", "D:\\photos\\a.JPG"))
    return root


def labelimg_yolo(root):
    write_file(root / "a.JPG", PIXELS)
    write_file(root / "a.txt", "0 0.35 0.35 0.5 0.5")
    write_file(root / "classes.txt", "no\n")
    return root


def coco_with_reversed_corners(root):
    return edit_json(
        create_coco(root), lambda d: d["annotations"][0].update(bbox=[120, 60, -100, -50])
    )


def cvat_rotated_box(root):
    rotated = {"bbox": [45, -15, 50, 100], "attributes": {"rotation": 90.0}}
    return edit_json(create_coco(root), lambda d: d["annotations"][0].update(rotated))


def coco_beside_jpeg_images(root):
    source = create_coco(root)
    (root / "images").rename(root / "JPEGImages")
    return source


def labelme(root):
    write_file(root / "a.JPG", PIXELS)
    shape = {"label": "no", "points": [[120, 10], [20, 60]], "shape_type": "rectangle"}
    write_file(root / "a.json", json.dumps({"shapes": [shape], "imagePath": "a.JPG"}))
    return root


def voc_with_a_stale_file(root):
    write_file(create_voc(root) / "Annotations/0.xml", VOC.replace("120", "150"))
    return root


def yolo_with_a_confidence(root):
    return create_yolo(root, "0 0.35 0.35 0.5 0.5 0.93")


def yolo_with_a_negative_size(root):
    return create_yolo(root, "0 0.35 0.35 -0.5 0.5")


def yolo_poses_without_yaml(root):
    write_file(labelimg_yolo(root) / "a.txt", "0 0.35 0.35 0.5 0.5 0.3 0.3 2 0.4 0.5 1")
    return root


def yolo_with_a_list_and_a_gap_in_the_ids(root):
    create_yolo(root, "7\t0.35 0.35 0.5 0.5 ")
    write_file(root / "val.txt", "C:\\sets\\mine\\images\\train\\a.JPG\n")
    return write_file(root / "data.yaml", "path: C:\\sets\\mine\nval: val.txt\nnames: {7: 'no'}\n")


@pytest.mark.parametrize(
    "make",
    [
        *(create_coco, label_studio_coco, cvat_coco, create_voc, labelimg_voc),
        *(create_yolo, roboflow_polygon, labelimg_yolo, yolo_with_a_list_and_a_gap_in_the_ids),
        *(coco_with_reversed_corners, cvat_rotated_box, coco_beside_jpeg_images, labelme),
        *(voc_with_a_stale_file, yolo_with_a_confidence, yolo_with_a_negative_size),
        yolo_poses_without_yaml,
    ],
)
@pytest.mark.parametrize("from_windows", [False, True])
def test_every_format_gives_the_same_sample(make, from_windows, tmp_path):
    source = make(tmp_path)
    for path in tmp_path.rglob("*.*"):
        if from_windows and path.suffix != ".JPG":
            path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    result = read_labeled(source)
    (sample,) = result.samples
    assert result.classes == sample.labels.names == ("no",)
    np.testing.assert_allclose(sample.labels.boxes, [BOX], atol=1e-4)
    assert sample.read().shape == PIXELS.shape
    assert not sample.labels.ignored.any()


@pytest.mark.parametrize(
    ("make", "images", "empty_file"),
    [
        (create_yolo, "images/train", "labels/train/b.txt"),
        (create_voc, "JPEGImages", "Annotations/b.xml"),
    ],
)
def test_an_empty_or_a_missing_label_file_means_no_objects(make, images, empty_file, tmp_path):
    source = make(tmp_path)
    for name in ("b.png", "c.png"):
        write_file(tmp_path / images / name, PIXELS)
    write_file(tmp_path / empty_file, "")
    assert [len(sample.labels.boxes) for sample in read_labeled(source).samples] == [1, 0, 0]


def test_crowds_and_difficult_objects_are_ignored(tmp_path):
    crowd = write_coco(tmp_path / "coco", {"a.jpg": (PIXELS, [(0, BOX, True)])}, ["no"])
    write_file(
        create_voc(tmp_path / "voc") / "Annotations/a.xml",
        VOC.replace("difficult>0", "difficult>1"),
    )
    for source in (crowd, tmp_path / "voc"):
        assert read_labeled(source).samples[0].labels.ignored.tolist() == [True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["annotations"][0].update(category_id=9), "unlisted category_id 9"),
        (lambda d: d["annotations"][0].update(bbox=[5, 5, math.inf, 4]), "not finite"),
        (lambda d: d["annotations"][0].update(bbox=[0.1, 0.1, 0.5, 0.5]), "fractions"),
        (lambda d: d["categories"][0].update(name=None), "name '' is empty"),
        (lambda d: d["categories"][0].update(name="\x1b[2Jcat"), "control character"),
        (lambda d: d["annotations"][0].pop("bbox"), "no 'bbox'"),
        (lambda d: d["images"][0].update(file_name="gone.jpg"), "gone.jpg"),
        (lambda d: d["images"][0].update(width=400), "labels are for 400x100"),
    ],
)
def test_invalid_coco_labels_raise_an_error_that_names_the_cause(change, message, tmp_path):
    path = edit_json(create_coco(tmp_path), change)
    with pytest.raises(UserError, match=message):
        read_labeled(path).samples[0].read()


@pytest.mark.parametrize(
    "line", ["3 .5 .5 .1 .1", "0 70 35 100 50", "0 .5 .5 .1", "0 0,5 0,5 0,1 0,1"]
)
def test_invalid_yolo_line_raises_an_error_that_names_it(line, tmp_path):
    with pytest.raises(UserError, match=r"a\.txt, line 1"):
        read_labeled(create_yolo(tmp_path, line))


def test_a_label_file_that_is_not_utf_8_is_named(tmp_path):
    source = create_yolo(tmp_path)
    (tmp_path / "labels/train/a.txt").write_text("0 0.35 0.35 0.5 0.5", "utf-16")
    with pytest.raises(UserError, match=r"a\.txt is not UTF-8"):
        read_labeled(source)


@pytest.mark.parametrize(
    ("make", "name", "content"),
    [
        (labelimg_yolo, "classes.txt", "für\nför".encode("cp1252")),
        (labelimg_voc, "a.xml", f'<?xml version="1.0" encoding="ANSI"?>{VOC}'.encode()),
    ],
)
def test_file_in_an_unknown_encoding_is_named(make, name, content, tmp_path):
    (make(tmp_path) / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        read_labeled(tmp_path)


def test_unknown_labelme_shape_is_an_error(tmp_path):
    edit_json(labelme(tmp_path) / "a.json", lambda d: d["shapes"][0].update(shape_type="cuboid"))
    with pytest.raises(UserError, match="unknown shape_type cuboid"):
        read_labeled(tmp_path)


def test_label_files_and_images_are_counted_if_unmatched(tmp_path, source_log):
    source = create_yolo(tmp_path)
    orphan = write_file(tmp_path / "labels/train/all%C3%A9e.txt", "0 .5 .5 .1 .1")
    read_labeled(source)
    assert "1 label files without an image skipped" in source_log.text
    write_file(tmp_path / "images/train/allée.jpg", PIXELS)
    with pytest.raises(UserError, match=r"1 of the 2 images .* 1 label files match no image"):
        read_labeled(source)
    orphan.unlink()
    read_labeled(source)
    assert "1 images without a label file" in source_log.text


def test_missing_coco_image_does_not_resolve_to_one_with_the_same_name(tmp_path):
    source = create_coco(tmp_path)
    edit_json(source, lambda document: document["images"][0].update(file_name="cam2/a.JPG"))
    with pytest.raises(UserError, match=f"{tmp_path}/images/cam2/a.JPG"):
        read_labeled(source)


def test_missing_yolo_val_directory_does_not_resolve_to_the_training_images(tmp_path):
    source = create_yolo(tmp_path)
    source.write_text("train: images/train\nval: /other/images/train\nnames: [a]")
    with pytest.raises(UserError, match="/other/images/train"):
        read_labeled(source)


def test_data_yaml_is_read_as_ultralytics_reads_it(tmp_path, monkeypatch):
    create_yolo(tmp_path / "sets/mine")
    text = "path: sets/mine\ntrain: images/train\nval: images/train\nnc: 1"
    monkeypatch.chdir(tmp_path)
    parts = read_parts([write_file(tmp_path / "configs/mine.yaml", text)])
    assert parts[0].samples[0].labels.names == ("class_0",)
    assert read_val_sets(parts, None) == []


def test_voc_image_sets_select_the_splits(tmp_path):
    write_file(create_voc(tmp_path) / "JPEGImages/b.JPG", PIXELS)
    write_file(tmp_path / "Annotations/b.xml", VOC.replace("a.JPG", "b.JPG"))
    write_file(tmp_path / "ImageSets/Main/train.txt", "a\n")
    write_file(tmp_path / "ImageSets/Main/val.txt", "b\n")
    parts = read_parts([tmp_path])
    splits = [*parts, *read_val_sets(parts, None)]
    assert [[s.path.stem for s in split.samples] for split in splits] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("exporter", "orientation", "size", "expected_shape"),
    [
        ("", 6, (100, 200), (200, 100)),
        ("", 6, (200, 100), (100, 200)),
        ("Label Studio", 6, (200, 100), (200, 100)),
        ("Label Studio", 3, (200, 100), (100, 200)),
    ],
)
def test_exif_orientation_follows_the_annotations(
    exporter, orientation, size, expected_shape, tmp_path
):
    source = write_coco(tmp_path, {"a.jpg": (PIXELS, [(0, [5, 5, 40, 30], False)])}, ["no"])
    (exif := PIL.Image.Exif())[0x0112] = orientation
    stored = PIL.Image.new("RGB", (200, 100))
    stored.getexif().update(exif)
    is_upright = exporter or size == (100, 200)
    # Draw the object on the image that the annotator saw.
    inverse = {6: PIL.Image.Transpose.ROTATE_90, 3: PIL.Image.Transpose.ROTATE_180}[orientation]
    annotated = PIL.ImageOps.exif_transpose(stored) if is_upright else stored
    annotated.paste("white", (5, 5, 40, 30))
    stored = annotated.transpose(inverse) if is_upright else annotated
    stored.save(tmp_path / "images/a.jpg", exif=exif)

    def change(document):
        document["images"][0].update(width=size[0], height=size[1])
        document["info"] = {"contributor": exporter}

    image = read_labeled(edit_json(source, change)).samples[0].read()
    assert image.shape[:2] == expected_shape
    assert image[5:30, 5:40].mean() > 240


def test_classes_that_one_source_distinguishes_stay_distinct():
    classes = ["K", "k", "M-12", "M1-2"]
    assert ClassNames().merge_lists(classes, ["k"]) == classes
    assert ClassNames().find_indices(classes, classes[::-1]) == {
        "K": 3,
        "k": 2,
        "M-12": 1,
        "M1-2": 0,
    }


def test_classes_match_by_spelling_and_by_chained_synonyms():
    names = ClassNames(["lorry=truck", "HGV=Lorry"])
    voc_six = ["aeroplane", "motorbike", "sofa", "tvmonitor", "diningtable", "pottedplant"]
    coco_six = ["airplane", "motorcycle", "couch", "tv", "dining table", "potted plant"]
    result = names.find_indices([*voc_six, "hgv", "van"], [*coco_six, "Truck"])
    assert result == dict(zip([*voc_six, "hgv"], range(7), strict=True))
