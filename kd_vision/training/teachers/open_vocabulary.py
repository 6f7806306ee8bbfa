"""Open-vocabulary detectors, prompted with class names: OWL-ViT, OWLv2 and Grounding DINO."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kd_vision.runtime.postprocessing import apply_nms
from kd_vision.training.config import MIN_CLASS_SCORE
from kd_vision.training.teachers.base import TeacherOutput, get_image_size
from kd_vision.training.teachers.hugging_face import HuggingFaceTeacher, load_pretrained
from kd_vision.training.teachers.presence import (
    REFERENCE_NOUNS,
    SYNONYM_SIMILARITY,
    ReferenceComparison,
)
from kd_vision.utils.array_types import Array, Image
from kd_vision.utils.errors import UserError

NMS_IOU = 0.5
STORED_OUTPUT_MIN_SCORE = 0.02  # part of the fingerprint of OWL outputs that 0.1.0 cached

Prompts = Mapping[str, Sequence[str]]  # each class's texts


def suppress_duplicates(
    boxes: Array, logits: Array, features: Array, min_score: float
) -> tuple[Tensor, Tensor, Tensor]:
    """These models predict several boxes per object, so apply NMS. `logits` are a sigmoid's."""
    scores = torch.tensor(logits).amax(1).sigmoid().numpy()
    rows = np.flatnonzero(scores >= min_score)
    rows = rows[apply_nms(boxes[rows], scores[rows], logits[rows].argmax(1), NMS_IOU)]
    return torch.tensor(boxes[rows]), torch.tensor(logits[rows]), torch.tensor(features[rows])


class OpenVocabularyTeacher(HuggingFaceTeacher):
    """A class's logit is the highest among its texts."""

    loader = "AutoModelForZeroShotObjectDetection"
    usual_threshold: float  # about the top score of an absent class, in everyday photos

    def __init__(self, name: str, config: Any, short_side: int, prompts: Prompts) -> None:
        super().__init__(name, config, short_side)
        self.classes = list(prompts)
        texts = [text for class_texts in prompts.values() for text in class_texts]
        self._phrases = [" ".join(text.replace("_", " ").lower().split()) for text in texts]
        self._class_starts = np.cumsum([0, *map(len, prompts.values())])[:-1]

    @property
    def _prompt_settings(self) -> list[Any]:
        is_grouped = len(self._phrases) > len(self.classes)
        return [self._phrases, self._class_starts.tolist()] if is_grouped else [self._phrases]

    def compare_with_references(
        self, entries: Sequence[TeacherOutput]
    ) -> ReferenceComparison | None:
        """Return None if an image's cache `entries` cannot be scored for other texts."""
        return None

    def _reduce_to_classes(self, by_phrase: Array) -> Array:
        """(n, phrases) to (n, classes)."""
        return np.asarray(np.maximum.reduceat(by_phrase, self._class_starts, axis=1))

    def _load_tokenizer(self) -> Any:
        tokenizer = load_pretrained(self.name, "AutoTokenizer")
        # Without its files, transformers creates an empty tokenizer, which encodes all prompts
        # equally.
        if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):
            raise UserError(f"the teacher {self.name} has no tokenizer files: download all of it")
        return tokenizer

    def _create_prompted_output(
        self, boxes: Array, logits: Array, features: Array
    ) -> TeacherOutput:
        """`logits` is (n, phrases)."""
        logits = self._reduce_to_classes(logits)
        return self._create_output(*suppress_duplicates(boxes, logits, features, self.min_score))


class OwlTeacher(OpenVocabularyTeacher):
    """Its image encoder does not depend on the texts, so the cache holds every box's embedding.

    In an entry, `features` are unit-length class embeddings, and the two columns of `logits` are
    the shift and the scale that turn a cosine similarity into a logit.
    """

    min_score = MIN_CLASS_SCORE
    usual_threshold = 0.2

    @cached_property
    def fingerprint(self) -> str:
        return self._hash_network([*self.preprocessing, "box embeddings"])

    @cached_property
    def output_fingerprint(self) -> str:
        settings = [*self.preprocessing, *self._prompt_settings, STORED_OUTPUT_MIN_SCORE]
        return self._hash_network(settings)

    @cached_property
    def _model(self) -> Any:
        model = copy.deepcopy(self.network).to(self._device)
        vision_model = getattr(model, self._config.model_type).vision_model
        # The encoder takes almost all of the time. The heads stay in float32, for box precision.
        vision_model.encoder.to(self._dtype)
        vision_model.pre_layernorm.register_forward_hook(lambda _, __, out: out.to(self._dtype))
        vision_model.post_layernorm.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        return model

    @torch.no_grad()
    def _embed_phrases(self, phrases: Sequence[str]) -> Array:
        """Return (phrases, width) unit vectors."""
        encoding = self._load_tokenizer()(
            [f"a photo of a {phrase}" for phrase in phrases],
            padding=True,
            truncation=True,
            max_length=self._config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        base_model = getattr(self.network, self._config.model_type)
        output = base_model.text_model(encoding["input_ids"], encoding["attention_mask"])
        return functional.normalize(base_model.text_projection(output.pooler_output)).numpy()

    @cached_property
    def _queries(self) -> Array:
        return self._embed_phrases(self._phrases)

    @cached_property
    def _reference_queries(self) -> Array:
        return self._embed_phrases(REFERENCE_NOUNS)

    @torch.no_grad()
    def encode_image(self, image: Image) -> TeacherOutput:
        grid = self._model.image_embedder(self._preprocess(image)["pixel_values"])[0]
        tokens, head = grid.flatten(1, 2), self._model.class_head
        shifts, scales = head.logit_shift(tokens), functional.elu(head.logit_scale(tokens)) + 1
        boxes = self._model.box_predictor(tokens, grid)[0]
        return TeacherOutput(
            self._decode_boxes(boxes, get_image_size(image)).numpy(),
            torch.cat([shifts, scales], -1)[0].cpu().numpy(),
            functional.normalize(head.dense0(tokens)[0]).half().cpu().numpy(),
        )

    def decode_entry(self, entry: TeacherOutput) -> TeacherOutput:
        logits = _compute_logits(entry, self._queries)
        return self._create_prompted_output(entry.boxes, logits, entry.features)

    def __call__(self, image: Image) -> TeacherOutput:
        return self.decode_entry(self.encode_image(image))

    def compare_with_references(
        self, entries: Sequence[TeacherOutput]
    ) -> ReferenceComparison | None:
        if not entries:
            return None
        by_phrase, by_noun = (
            np.vstack([_compute_logits(entry, queries) for entry in entries])
            for queries in (self._queries, self._reference_queries)
        )
        by_class = self._reduce_to_classes(by_phrase)
        similarities = self._reduce_to_classes(self._reference_queries @ self._queries.T)
        competing = np.where(similarities.T < SYNONYM_SIMILARITY, by_noun[by_class.argmax(0)], -1e4)
        max_scores = torch.tensor(by_noun.max(0)).sigmoid().numpy()
        return ReferenceComparison(max_scores, competing.max(1) > by_class.max(0))


def _compute_logits(entry: TeacherOutput, queries: Array) -> Array:
    """Return (boxes, queries), as OWL's class head does."""
    similarities = entry.features.astype(np.float32) @ queries.T
    return np.asarray((similarities + entry.logits[:, :1]) * entry.logits[:, 1:])


class GroundingDinoTeacher(OpenVocabularyTeacher):
    """Its encoder fuses image and text, so each set of texts has its own cache."""

    min_score = 0.1
    usual_threshold = 0.35

    @property
    def preprocessing(self) -> list[Any]:
        return [*super().preprocessing, *self._prompt_settings]

    @cached_property
    def _text(self) -> tuple[Any, list[list[int]]]:
        """The prompt with a sentence per phrase, and each phrase's token indices."""
        phrases = [phrase.replace(".", " ").replace("?", " ") for phrase in self._phrases]
        tokenizer = self._load_tokenizer()
        encoding = tokenizer(". ".join(phrases) + ".", return_tensors="pt")
        if encoding["input_ids"].shape[1] > self._config.max_text_len:
            raise UserError(f"the classes' names are more than the teacher {self.name} can read")
        ends = np.cumsum([len(tokenizer.tokenize(phrase)) + 1 for phrase in phrases]).tolist()
        spans = zip([0, *ends], ends, strict=False)
        return encoding.to(self._device), [list(range(start + 1, end)) for start, end in spans]

    @torch.no_grad()
    def __call__(self, image: Image) -> TeacherOutput:
        encoding, token_indices = self._text
        output = self.network.to(self._device)(**self._preprocess(image), **encoding)
        logits = torch.stack([output.logits[0][:, tokens].amax(-1) for tokens in token_indices], -1)
        boxes = self._decode_boxes(output.pred_boxes[0], get_image_size(image))
        tensors = boxes, logits, output.last_hidden_state[0]
        return self._create_prompted_output(*(tensor.cpu().numpy() for tensor in tensors))


FAMILIES: dict[str, type[OpenVocabularyTeacher]] = {
    **dict.fromkeys(("owlvit", "owlv2"), OwlTeacher),
    **dict.fromkeys(("grounding-dino", "mm-grounding-dino"), GroundingDinoTeacher),
}
