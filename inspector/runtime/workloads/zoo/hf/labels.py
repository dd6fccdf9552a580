"""What a model needs to compute its own loss."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from inspector.runtime.workloads.zoo.hf.images import Size
from inspector.runtime.workloads.zoo.hf.spec import Inputs, ModelSpec
from inspector.runtime.workloads.zoo.hf.text import CHOICES, codebooks, random_tokens

_OBJECTS = 3  # in each image
_IGNORED = -100
# Enough for CTC, which needs more frames than labels after the encoder has shortened them.
_SAMPLES_FOR_A_LABEL, _FRAMES_FOR_A_LABEL = 2000, 20


def labels_for(spec: ModelSpec, inputs: Inputs, batch: int, length: int, size: Size) -> Inputs:
    """The inputs that give a loss. `length` counts the text's tokens; `size` is the image's."""
    config, classes = spec.config, max(spec.config.num_labels, 1)
    if spec.takes("return_loss"):
        return {"return_loss": True}
    if spec.takes("start_positions"):
        starts, ends = torch.randint(length, (2, batch))
        return {"start_positions": starts, "end_positions": ends}
    if spec.takes("mask_labels"):
        return {
            "mask_labels": [_masks(size) for _ in range(batch)],
            "class_labels": [torch.randint(classes, (_OBJECTS,)) for _ in range(batch)],
        }
    if spec.takes("bool_masked_pos") and spec.is_for("MaskedImageModeling|PreTraining"):
        patches = math.prod(side // config.patch_size for side in size)
        if frames := getattr(config, "num_frames", None):
            patches *= frames // config.tubelet_size
        return {"bool_masked_pos": (torch.arange(patches) % 2 == 0).repeat(batch, 1)}
    if not spec.takes("labels") and not spec.is_for("SequenceClassification"):
        return {}
    if spec.is_for("SemanticSegmentation"):
        return {"labels": torch.randint(classes, (batch, *size))}
    if spec.is_for("Detection|Segmentation"):
        masks = size if spec.is_for("Segmentation") else None
        return {"labels": [_objects(classes, masks) for _ in range(batch)]}
    if spec.is_for("DepthEstimation"):
        return {"labels": torch.rand(batch, *size)}
    if spec.is_for("TokenClassification"):
        return {"labels": torch.randint(classes, inputs["input_ids"].shape)}
    if spec.is_for("MultipleChoice|NextSentence"):
        return {"labels": torch.randint(CHOICES, (batch,))}
    if spec.is_for("QuestionAnswering") and not spec.takes("decoder_input_ids"):
        return {"labels": torch.rand(batch, classes)}  # a score for each known answer
    if spec.is_for("Classification|XVector"):
        if config.problem_type in ("multi_label_classification", "regression") and classes > 1:
            return {"labels": torch.rand(batch, classes)}
        return {"labels": torch.rand(batch) if classes == 1 else torch.randint(classes, (batch,))}
    if spec.is_for("ForCTC"):
        if (samples := inputs.get("input_values")) is not None:
            count = samples.shape[-1] // _SAMPLES_FOR_A_LABEL
        else:
            count = inputs["input_features"].shape[1] // _FRAMES_FOR_A_LABEL
        return {"labels": random_tokens(spec, batch, max(count, 1))}
    return {
        "labels": _next_tokens(spec, inputs, batch, length),
        **spec.taken(next_sentence_label=torch.randint(2, (batch,))),
    }


def _next_tokens(spec: ModelSpec, inputs: Inputs, batch: int, length: int) -> Tensor:
    if codebooks(spec) > 1:
        return random_tokens(spec, batch, length, codebooks(spec))
    tokens = inputs.get("input_ids")
    if tokens is not None and tokens.shape[1] == length:
        return tokens
    if tokens is None or spec.config.is_encoder_decoder:
        return random_tokens(spec, batch, length)
    labels = tokens.clone()
    labels[:, :-length] = _IGNORED  # the placeholders
    return labels


def _masks(size: Size) -> Tensor:
    return (torch.rand(_OBJECTS, *size) > 0.5).float()


def _objects(classes: int, size: Size | None) -> Inputs:
    # A box is its centre, width and height, as shares of the image's sides.
    boxes = 0.4 * torch.rand(_OBJECTS, 4) + torch.tensor([0.3, 0.3, 0.1, 0.1])
    objects = {"class_labels": torch.randint(classes, (_OBJECTS,)), "boxes": boxes}
    return objects | ({"masks": _masks(size)} if size else {})
