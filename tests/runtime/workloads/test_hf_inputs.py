"""`hf:` gives each kind of model the inputs and labels that its processor would."""

import json
import re
from pathlib import Path

import PIL.Image
import pytest
import torch
import transformers

import inspector
from inspector.jobs.job import Job
from inspector.runtime.workloads import zoo
from inspector.runtime.workloads.workload import build
from tests.support import oracle

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**SMALL, "vocab_size": 64}
VISION = {**SMALL, "image_size": 32, "patch_size": 8}
LLAMA = {**TEXT, "model_type": "llama"}
SEQ2SEQ = {
    "d_model": 16,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
}
RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [32] * 4,
    "depths": [1] * 4,
    "out_indices": [1, 2, 3, 4],
}
MARK = 63  # the token that stands for a patch or a frame
LLAVA = {"text_config": LLAMA, "vision_config": VISION, "image_token_index": MARK}
WHISPER = {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 10}
WAV2VEC2 = {**TEXT, "conv_dim": [8] * 7, "mask_time_prob": 0, "layerdrop": 0}
MASK2FORMER = {
    "backbone_config": RESNET,
    **dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim"), 32),
    **dict.fromkeys(("encoder_feedforward_dim", "dim_feedforward", "train_num_points"), 16),
    "encoder_layers": 1,
    "decoder_layers": 2,
    "num_queries": 5,
}
QWEN2_VL = {
    "text_config": {
        **TEXT,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    },
    "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
    "image_token_id": MARK,
    "vision_start_token_id": 61,
    "vision_end_token_id": 62,
}


def saved(folder, architecture, fields):
    model_type = getattr(transformers, architecture).config_class.model_type
    config = {**fields, "model_type": model_type, "architectures": [architecture]}
    Path(folder, "config.json").write_text(json.dumps(config))
    return f"hf:{folder}"


def integers(*shape):
    return torch.ones(shape, dtype=torch.long)


def marked(count):
    """Three rows of `count` placeholders and 8 tokens of text."""
    tokens = torch.cat([torch.full((3, count), MARK), integers(3, 8)], 1)
    labels = tokens.masked_fill(tokens == MARK, -100)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def layout(value):
    if isinstance(value, dict):
        return {name: layout(item) for name, item in value.items()}
    if isinstance(value, list):
        return [layout(item) for item in value]
    return (tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else value


IMAGES, TOKENS = torch.randn(3, 3, 32, 32), integers(3, 8)
OBJECTS = {"class_labels": integers(3), "boxes": torch.full((3, 4), 0.3)}
# An architecture's fields, the options, and a batch of three as transformers documents it.
CASES = {
    "LlamaForCausalLM": (TEXT, {"seq": 8}, {"input_ids": TOKENS, "labels": TOKENS}),
    "BertForMultipleChoice": (
        TEXT,
        {"seq": 8},
        {"input_ids": integers(3, 2, 8), "labels": integers(3)},
    ),
    "LayoutLMForTokenClassification": (TEXT, {"seq": 8}, {"input_ids": TOKENS, "labels": TOKENS}),
    "BartForConditionalGeneration": (
        {**SEQ2SEQ, "vocab_size": 64},
        {"seq": 8},
        {"input_ids": TOKENS, "labels": TOKENS},
    ),
    "ViTForImageClassification": (VISION, {}, {"pixel_values": IMAGES, "labels": integers(3)}),
    "ViTForMaskedImageModeling": (
        {**VISION, "encoder_stride": 8},
        {},
        {"pixel_values": IMAGES, "bool_masked_pos": (torch.arange(16) < 8).repeat(3, 1)},
    ),
    "YolosForObjectDetection": (
        {**VISION, "image_size": [32, 32], "num_detection_tokens": 5},
        {},
        {"pixel_values": IMAGES, "labels": [OBJECTS] * 3},
    ),
    "SegformerForSemanticSegmentation": (
        {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4},
        {"image_size": 32},
        {"pixel_values": IMAGES, "labels": integers(3, 32, 32)},
    ),
    "Mask2FormerForUniversalSegmentation": (
        MASK2FORMER,
        {"image_size": 32},
        {
            "pixel_values": IMAGES,
            "mask_labels": [torch.ones(3, 32, 32)] * 3,
            "class_labels": [integers(3)] * 3,
        },
    ),
    "MusicgenForCausalLM": (
        {**TEXT, "ffn_dim": 16, "num_codebooks": 2, "pad_token_id": 0, "bos_token_id": 0},
        {"seq": 8},
        {"input_ids": integers(6, 8), "labels": integers(3, 8, 2)},
    ),
    "Wav2Vec2ForCTC": (
        WAV2VEC2,
        {"seq": 4000},
        {"input_values": torch.randn(3, 4000), "labels": integers(3, 2)},
    ),
    "ParakeetForCTC": (
        {
            "encoder_config": {**SMALL, "subsampling_conv_channels": 4, "layerdrop": 0.0},
            "vocab_size": 64,
            "pad_token_id": 0,
        },
        {"audio_length": 80},
        {
            "input_features": torch.randn(3, 80, 80),
            "attention_mask": integers(3, 80),
            "labels": integers(3, 4),
        },
    ),
    "ASTForAudioClassification": (
        {**SMALL, "num_mel_bins": 32, "max_length": 48},
        {},
        {"input_values": torch.randn(3, 48, 32), "labels": integers(3)},
    ),
    "WhisperForAudioClassification": (
        WHISPER,
        {"seq": 8},
        {"input_features": torch.randn(3, 8, 20), "labels": integers(3)},
    ),
    "WhisperForConditionalGeneration": (
        WHISPER,
        {"seq": 8},
        {"input_features": torch.randn(3, 8, 20), "labels": TOKENS},
    ),
    "VideoMAEForVideoClassification": (
        {**VISION, "num_frames": 4},
        {},
        {"pixel_values": torch.randn(3, 4, 3, 32, 32), "labels": integers(3)},
    ),
    "CLIPModel": (
        {"text_config": TEXT, "vision_config": VISION},
        {"seq": 8},
        {"pixel_values": IMAGES, "input_ids": TOKENS, "return_loss": True},
    ),
    # An image of 32 by 32 has 16 patches of 8 by 8.
    "LlavaForConditionalGeneration": (LLAVA, {"seq": 8}, {"pixel_values": IMAGES, **marked(16)}),
}


@pytest.mark.parametrize("architecture", CASES)
def test_inputs_have_the_documented_layout_and_give_a_loss(tmp_path, architecture):
    fields, options, batch = CASES[architecture]
    target = saved(tmp_path, architecture, fields)
    step, _ = build(Job(target, {"batch": 3, **options}))
    assert layout(step.kwargs) == layout(batch)
    assert step.model(**step.kwargs).loss.isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CASES)
def test_the_figures_are_those_of_a_plain_step(run, architecture):
    fields, options, batch = CASES[architecture]
    settings = [part for key, value in options.items() for part in ("--set", f"{key}={value}")]
    target = saved("empty", architecture, fields)
    status, _, error = run(target, "--batch", "3", *settings, "--no-timing", "--out", "out")
    assert status == 0, error
    config = transformers.AutoConfig.from_pretrained("empty")
    config.use_cache = config.get_text_config().use_cache = False
    if "image_size" in options:
        config.image_size = options["image_size"]
    truth = oracle.step(getattr(transformers, architecture)(config).train(), (), batch)
    assert inspector.load("out/profile.json").held_bytes == truth.held_bytes


def test_patches_are_laid_out_as_the_processor_does(tmp_path):
    target = saved(tmp_path, "Qwen2VLForConditionalGeneration", QWEN2_VL)
    step, _ = build(Job(target, {"seq": 8, "image_size": (56, 112)}))
    images = [PIL.Image.new("RGB", (112, 56))] * 2
    processed = transformers.Qwen2VLImageProcessor()(images=images, return_tensors="pt")
    assert step.kwargs["pixel_values"].shape == processed["pixel_values"].shape
    assert step.kwargs["image_grid_thw"].tolist() == processed["image_grid_thw"].tolist()
    # 4 by 8 patches, merged 2 by 2
    assert step.kwargs["input_ids"][:, :-8].tolist() == [[61, *[MARK] * 8, 62]] * 2


def test_audio_has_its_placeholders_in_the_text(tmp_path):
    fields = {"text_config": LLAMA, "audio_config": WHISPER, "audio_token_index": MARK}
    target = saved(tmp_path, "Qwen2AudioForConditionalGeneration", fields)
    step, _ = build(Job(target, {"seq": 8}))
    assert step.kwargs["input_features"].shape == (2, 8, 20)
    # A convolution and a pooling each halve the 20 frames.
    assert (step.kwargs["input_ids"] == MARK).sum(1).tolist() == [5, 5]


def test_the_image_size_reaches_the_tower_and_the_text(tmp_path):
    target = saved(tmp_path, "LlavaForConditionalGeneration", LLAVA)
    step, _ = build(Job(target, {"batch": 3, "seq": 8, "image_size": 48}))
    assert layout(step.kwargs) == layout({"pixel_values": torch.ones(3, 3, 48, 48), **marked(36)})
    assert torch.equal(step.kwargs["labels"] == -100, step.kwargs["input_ids"] == MARK)


def test_text_only_leaves_the_images_out_and_says_so(run):
    target = saved("empty", "LlavaForConditionalGeneration", LLAVA)
    status, output, _ = run(target, "--seq", "8", "--no-timing", "--set", "text_only=true")
    assert status == 0 and re.search(r"took no part.*vision_tower", " ".join(output.split()))


def test_a_sweep_knows_which_options_a_model_takes(tmp_path):
    tried = {"image_size": 32, "audio_length": 100, "text_only": True}
    saved(tmp_path, "LlavaForConditionalGeneration", LLAVA)
    assert tried.keys() & zoo.option_names("hf", str(tmp_path), tried) == {
        "image_size",
        "text_only",
    }


@pytest.mark.parametrize(
    ("architecture", "setting", "message"),
    [
        ("LlamaForCausalLM", "image_size=32", "has no input with an image_size"),
        ("ViTForImageClassification", "audio_length=9", "has no input with an audio_length"),
        ("ViTForImageClassification", "image_size=0", "image_size cannot be 0"),
        ("ViTForImageClassification", "text_only=true", "takes no text"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(run, architecture, setting, message):
    status, _, error = run(saved("empty", architecture, CASES[architecture][0]), "--set", setting)
    assert status == 1 and message in error


def test_a_model_with_several_tokens_a_position_gets_a_factory(run):
    fields = {**TEXT, "ffn_dim": 16, "num_codebooks": 2, "codebook_vocab_size": 8}
    fields |= {"audio_pad_token_id": 0, "codec_config": {"num_hidden_layers": 1}}
    status, _, error = run(saved("empty", "KyutaiSpeechToTextForConditionalGeneration", fields))
    assert status == 1 and "def build():" in error


def test_inputs_that_cannot_be_guessed_get_a_factory_that_runs(run):
    fields = {"context_length": 16, "patch_length": 4, "patch_stride": 4, "d_model": 8}
    status, _, error = run(saved("empty", "PatchTSTForPrediction", fields))
    assert status == 1 and "PatchTSTForPrediction cannot be guessed" in error
    factory = error[error.index("def build():") :]
    batch = "past_values=torch.ones(2, 16, 1), future_values=torch.ones(2, 24, 1)"
    Path("file.py").write_text("import torch\n" + factory.replace("...", batch))
    assert run("file.py:build", "--no-timing")[0] == 0
