"""Tiny random models of each family's real classes, against that family's own post-processing."""

import numpy as np
import pytest
import torch
import transformers as hf
from support import load_image

from kd_vision.training.teachers.factory import open_teacher
from kd_vision.utils.boxes import box_area, pairwise_iou
from kd_vision.utils.errors import UserError

IMAGE = load_image("coffee")[:240, :560]  # wide, so that padding and stretching differ
RGB = IMAGE[..., ::-1].copy()
CLASSES = ["traffic cone", "cup"]
LABELS = {"id2label": dict(enumerate(CLASSES))}
SQUARE, ANY_SHAPE = {"height": 128, "width": 128}, {"shortest_edge": 96, "longest_edge": 1333}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 10}
DETR |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
REAL_TIME = {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32}
REAL_TIME |= {"decoder_in_channels": [32] * 3}


def resnet(*stages):
    return hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4, out_indices=list(stages)
    )


def closed_set(family):
    detr_like, real_time = DETR | LABELS, DETR | LABELS | REAL_TIME
    return {
        "yolos": lambda: (
            hf.YolosConfig(**ENCODER, **LABELS, image_size=[96, 224], num_detection_tokens=10),
            hf.YolosImageProcessor(size=ANY_SHAPE),
        ),
        "conditional_detr": lambda: (
            hf.ConditionalDetrConfig(**detr_like, backbone_config=resnet(4)),
            hf.ConditionalDetrImageProcessor(size=ANY_SHAPE),
        ),
        "deformable_detr": lambda: (
            hf.DeformableDetrConfig(**detr_like, backbone_config=resnet(2, 3, 4)),
            hf.DeformableDetrImageProcessor(size=ANY_SHAPE),
        ),
        "rt_detr": lambda: (
            hf.RTDetrConfig(**real_time, backbone_config=resnet(2, 3, 4)),
            hf.RTDetrImageProcessor(size=SQUARE),
        ),
        "d_fine": lambda: (
            hf.DFineConfig(**real_time, backbone_config=resnet(2, 3, 4)),
            hf.RTDetrImageProcessor(size=SQUARE),
        ),
    }[family]()


def save_and_open(loader, config, processor, directory):
    torch.manual_seed(0)
    model = loader.from_config(config).eval()
    for parameter in model.parameters():  # many heads start at zero
        parameter += 0.05 * torch.randn_like(parameter)
    for name, module in model.named_modules():
        if name.endswith("box_head.dense2"):  # OWL's initial weights give only degenerate boxes
            for parameter in module.parameters():
                parameter *= 1e-3
    for part in (model, processor):
        part.save_pretrained(directory)
    teacher = open_teacher(str(directory), 96, CLASSES)
    teacher.min_score = 0
    return model, teacher


def assert_same_best_object(teacher, expected, tolerance=1e-3):
    output, boxes = teacher(IMAGE), expected["boxes"].numpy().clip(0, IMAGE.shape[1::-1] * 2)
    best = (expected["scores"].numpy() * (box_area(boxes) > 0)).argmax()  # some lie in the padding
    scores = teacher.scores(output.logits)
    same = pairwise_iou(boxes[best, None], output.boxes)[0] > 1 - 10 * tolerance
    assert scores[same].max() == pytest.approx(float(expected["scores"][best]), abs=tolerance)
    assert output.logits.shape[1] == len(CLASSES) + 1
    assert len(output.features) == len(output.boxes)
    assert np.isfinite(output.features).all()


@pytest.mark.parametrize(
    "family", ["yolos", "conditional_detr", "deformable_detr", "rt_detr", "d_fine"]
)
@torch.no_grad()
def test_closed_set_teacher_matches_its_familys_postprocessing(family, tmp_path):
    config, processor = closed_set(family)
    model, teacher = save_and_open(hf.AutoModelForObjectDetection, config, processor, tmp_path)
    output = model(**processor(RGB, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0, [IMAGE.shape[:2]])
    assert teacher.classes == CLASSES
    # The input is 96 x 224, or a square of 128. YOLOS has no deep convolution.
    grid = {"yolos": (0, 0, 0), "rt_detr": (4, 4, 32), "d_fine": (4, 4, 32)}.get(family, (3, 7, 32))
    assert teacher(IMAGE).feature_map.shape == grid
    assert_same_best_object(teacher, expected)


@pytest.mark.parametrize("family", ["conditional_detr", "rt_detr", "d_fine"])
@torch.no_grad()
def test_teacher_that_was_fine_tuned_on_padded_inputs_gives_boxes_in_image_pixels(family, tmp_path):
    config, default_processor = closed_set(family)
    size = {"max_height": 128, "max_width": 128}
    processor = type(default_processor)(size=size, do_pad=True, pad_size=SQUARE)
    model, teacher = save_and_open(hf.AutoModelForObjectDetection, config, processor, tmp_path)
    inputs = processor(RGB, return_tensors="pt")
    # The processor normalizes training boxes by the padded input.
    padded_size = (
        torch.tensor(IMAGE.shape[:2]) * 128 / inputs["pixel_mask"][0].nonzero().amax(0).add(1)
    )
    (expected,) = processor.post_process_object_detection(model(**inputs), 0, padded_size[None])
    assert_same_best_object(teacher, expected)


@torch.no_grad()
def test_owlv2_teacher_matches_its_postprocessing_with_square_padding(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained("google/owlvit-base-patch32")
    config = hf.Owlv2Config(
        text_config=ENCODER,
        vision_config=ENCODER | {"image_size": 128, "patch_size": 32},
        projection_dim=32,
    )
    processor = hf.Owlv2Processor(hf.Owlv2ImageProcessor(size=SQUARE), tokenizer)
    model, teacher = save_and_open(
        hf.AutoModelForZeroShotObjectDetection, config, processor, tmp_path
    )
    text = [f"a photo of a {name}" for name in CLASSES]
    output = model(**processor(RGB, [text], return_tensors="pt"))
    (expected,) = processor.post_process_grounded_object_detection(output, 0, [IMAGE.shape[:2]])
    assert_same_best_object(teacher, expected, tolerance=0.01)


@torch.no_grad()
def test_grounding_dino_teacher_matches_its_postprocessing(tmp_path):
    special = {"[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103, ".": 1012}
    words = {number: f"unused{number}" for number in range(1030)}
    words |= {number: word for word, number in special.items()}
    words |= {1: "traffic", 2: "cone", 3: "cup"}
    tokenizer = hf.BertTokenizer({word: number for number, word in words.items()})
    swin = hf.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4])
    text = hf.BertConfig(**ENCODER, vocab_size=1030)
    config = hf.GroundingDinoConfig(**DETR, backbone_config=swin, text_config=text)
    processor = hf.GroundingDinoProcessor(hf.GroundingDinoImageProcessor(size=ANY_SHAPE), tokenizer)
    model, teacher = save_and_open(
        hf.AutoModelForZeroShotObjectDetection, config, processor, tmp_path
    )
    output = model(**processor(RGB, "traffic cone. cup.", return_tensors="pt"))
    output.logits[..., [0, 3, 5, 6]] = -torch.inf  # special tokens and periods are no class
    (expected,) = processor.post_process_grounded_object_detection(
        output, threshold=0, target_sizes=[IMAGE.shape[:2]]
    )
    assert_same_best_object(teacher, expected)


def test_open_vocabulary_teacher_without_a_tokenizer_is_rejected(tmp_path):
    config = hf.OwlViTConfig(text_config=ENCODER, vision_config=ENCODER, projection_dim=32)
    hf.OwlViTForObjectDetection(config).save_pretrained(tmp_path)
    hf.OwlViTImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="no tokenizer files"):
        open_teacher(str(tmp_path), 96, CLASSES)(IMAGE)
