"""`--prompts`, and the cache of box embeddings, on a tiny OWL-ViT with random weights."""

import numpy as np
import pytest
import torch
import transformers as hf
from support import IMAGE_DIRECTORY, load_image

from kd_vision.cli.config_flags import load_config
from kd_vision.data.sources import read_parts
from kd_vision.training.config import LabelConfig
from kd_vision.training.dataset.builder import open_sources, pseudo_label, resolve_classes
from kd_vision.training.teachers.factory import open_teacher
from kd_vision.training.teachers.open_vocabulary import OwlTeacher
from kd_vision.utils.errors import UserError

ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 32}


@pytest.fixture(scope="module")
def tiny_owl(tmp_path_factory):
    directory = tmp_path_factory.mktemp("owl")
    vision = ENCODER | {"image_size": 128, "patch_size": 32}
    config = hf.OwlViTConfig(text_config=ENCODER, vision_config=vision, projection_dim=32)
    torch.manual_seed(0)
    model = hf.OwlViTForObjectDetection(config)
    with torch.no_grad():  # the initial heads give saturated scores and degenerate boxes
        for parameter in [*model.box_head.parameters(), *model.class_head.parameters()]:
            parameter.normal_(std=0.02)
    model.save_pretrained(directory)
    hf.OwlViTImageProcessor(size={"height": 128, "width": 128}).save_pretrained(directory)
    hf.AutoTokenizer.from_pretrained("google/owlvit-base-patch32").save_pretrained(directory)
    return str(directory)


def create_config(**flags):
    return load_config(LabelConfig, {"data": [IMAGE_DIRECTORY], "output": ".", **flags})


def test_class_with_several_texts_scores_as_its_best_text(tiny_owl):
    def compute_max_scores(prompts):
        teacher = open_teacher(tiny_owl, 96, prompts)
        return teacher.scores(teacher(load_image("coffee")).logits).max(0)

    texts = ["mug", "wooden table"]
    separate = [compute_max_scores([text])[0] for text in texts]
    assert separate[0] != pytest.approx(separate[1], abs=2e-3)
    for order in (texts, texts[::-1]):
        assert compute_max_scores({"thing": order}) == pytest.approx([max(separate)], abs=1e-3)


def test_another_name_needs_no_image_inference(tiny_owl, tmp_path, monkeypatch):
    def compute_scores(text):
        flags = {"prompts": [f"thing={text}"], "class_scores": ["thing=0.05"]}
        config = create_config(prompted_teacher=tiny_owl, **flags)
        labeled = pseudo_label(open_sources(config, read_parts(config.data), [], tmp_path), config)
        assert labeled.classes == ["thing"]
        return np.concatenate([example.objects.scores for example in labeled.examples])

    first = compute_scores("mug")
    monkeypatch.setattr(OwlTeacher, "encode_image", lambda *_: pytest.fail("cache miss"))
    assert compute_scores("wooden table").max() != first.max()
    np.testing.assert_array_equal(compute_scores("mug"), first)


def test_prompted_class_leaves_the_closed_set_teacher(tiny_owl):
    flags = {"classes": ["Person", "cat"], "prompts": ["person=astronaut", "person=pilot"]}
    classes, ensemble = resolve_classes([], create_config(prompted_teacher=tiny_owl, **flags))
    assert classes == ["Person", "cat"]
    assert (ensemble.find_columns(classes) >= 0).tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prompts": ["pallet"]}, "prompts must be written as NAME=TEXT, not 'pallet'"),
        ({"prompts": ["pallet= "]}, "NAME=TEXT"),
        ({"prompts": ["palet=crate"], "classes": ["pallet"]}, "'palet'.* Did you mean pallet"),
        ({"prompts": ["cat=tabby"], "prompted_teacher": "none"}, "--prompts needs a teacher"),
        ({"class_scores": ["pallet=nan"]}, "class_scores must be written as NAME=SCORE"),
        ({"class_scores": ["pallet=1"]}, "below 1"),
    ],
)
def test_invalid_prompt_or_class_score_is_rejected(flags, message):
    with pytest.raises(UserError, match=message):
        resolve_classes([], create_config(**flags))
