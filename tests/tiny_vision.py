"""Small vision-language models with random weights and real processors, and plain transformers as their reference."""

import io

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.utils import is_torchvision_available

from grpo.models.inspection import inspect_model
from grpo.models.vision.loading import VideoSettings, accepting_video_settings, read_processor
from tests import tiny

KINDS = ("smolvlm", "qwen3_vl", "gemma3", "qwen3_5", "gemma4", "qwen2_5_vl", "llava")
VOCABULARY = 288

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "pad_token_id": tiny.PAD,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 8,
}
_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def picture(seed=0, width=48, height=32):
    """A PNG file of noise."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def opened(file):
    return PIL.Image.open(io.BytesIO(file))


def user_turn(text, images=1):
    return [{"role": "user", "content": [{"type": "image"}] * images + [{"type": "text", "text": text}]}]


def make_vlm(kind="smolvlm", seed=0, **text_overrides):
    """A model and its transformers processor. The chat template is the processor's alone."""
    with accepting_video_settings():
        config, processor = _MAKERS[kind](_TEXT | text_overrides)
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    return tiny.shake(model, 0.2), processor


def save_vlm(folder, kind="smolvlm", seed=0, **text_overrides):
    """Writes a model with its processor, and returns the folder's name."""
    model, processor = make_vlm(kind, seed, **text_overrides)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def our_processor(model, processor):
    """The `Processor` for what `make_vlm` returned."""
    return inspect_model(model, processor).processor


def load_vlm(folder, **options):
    """A saved model and processor, as transformers loads them. It cannot load a video processor without torchvision."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = read_processor(str(folder), revision=None, tokenizer=tokenizer, trust_remote_code=False)
    return AutoModelForImageTextToText.from_pretrained(folder, **options), processor


def plain_inputs(processor, messages, pictures):
    """The processor's own tensors for a prompt."""
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    images = [list(map(opened, pictures))] if pictures else None
    return dict(processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))


def plain_logprobs(model, processor, messages, pictures, ids):
    """The log-probs of the response `ids`, from the model's own processor and forward pass over that one sequence."""
    inputs = plain_inputs(processor, messages, pictures)
    response = torch.tensor([[int(token) for token in ids]])
    del inputs["attention_mask"]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], response], dim=1)
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(response)], dim=1)
    if pictures:
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    logits = model(**inputs).logits[0, -len(ids) - 1 : -1]
    return logits.float().log_softmax(-1).gather(1, response.T)[:, 0]


def plain_sequence_logprobs(model, processor, ids, pictures):
    """The log-prob of each of `ids` but the first, which have the pictures' placeholders anywhere among them."""
    inputs = plain_inputs(processor, user_turn("", len(pictures)), pictures)
    del inputs["attention_mask"]
    inputs["input_ids"] = torch.tensor([[int(token) for token in ids]])
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = (inputs["input_ids"] == model.config.image_token_id).long()
    return model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][:, 1:].T)[:, 0]


def _tokenizer(tokens=(), **named):
    """`tiny`'s tokenizer, with more special tokens and no template."""
    core = tiny.make_tokenizer().backend_tokenizer
    core.add_special_tokens([*tokens, *named.values()])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=named, **specials)


def _template(image):
    return (
        "<s>{% for turn in messages %}{{ turn.role }}:{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for part in turn.content %}{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def _image_processor(name, **settings):
    """The one that transformers would load here."""
    return getattr(transformers, name if is_torchvision_available() else f"{name}Pil")(**settings)


def _video_processor(name, **settings):
    if is_torchvision_available():
        return getattr(transformers, name)(**settings)
    return VideoSettings({"video_processor_type": name, **settings})


def _smolvlm(text):
    """As SmolVLM-256M, an Idefics3. A picture is cut into tiles, with text between their placeholders."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer(["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles])
    images = _image_processor("Idefics3ImageProcessor", size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_template("<image>"))
    config = AutoConfig.for_model(
        "idefics3",
        text_config={"model_type": "llama", **text},
        vision_config={"image_size": 32, "patch_size": 8, **_TOWER},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=tiny.PAD,
    )
    return config, processor


def _qwen(kind, text, tower, processor_class="Qwen3VLProcessor", video_class="Qwen3VLVideoProcessor"):
    tokenizer = _tokenizer(_QWEN_TOKENS)
    start, end, image, video = tokenizer.convert_tokens_to_ids(_QWEN_TOKENS)
    size = {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}
    processor = getattr(transformers, processor_class)(
        image_processor=_image_processor("Qwen2VLImageProcessor", patch_size=8, size=size),
        tokenizer=tokenizer,
        video_processor=_video_processor(video_class, patch_size=8),
        chat_template=_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    half = text["head_dim"] // 2
    sections = [half - 2 * (half // 3), half // 3, half // 3]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "partial_rotary_factor": 1.0}
    config = AutoConfig.for_model(
        kind,
        text_config={"rope_parameters": rope, **text},
        vision_config=_QWEN_TOWER | {"out_hidden_size": text["hidden_size"]} | tower,
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    return config, processor


def _qwen3_vl(text):
    return _qwen("qwen3_vl", text, {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]})


def _qwen2_5_vl(text):
    tower = {"window_size": 32, "fullatt_block_indexes": [1]}
    return _qwen("qwen2_5_vl", text, tower, "Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor")


def _qwen3_5(text):
    hybrid = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    return _qwen("qwen3_5", hybrid | text, {"num_position_embeddings": 16})


def _gemma3(text):
    """An image has more tokens than the sliding window."""
    tokenizer = _tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    images = _image_processor("Gemma3ImageProcessor", size={"height": 32, "width": 32})
    template = _template("<start_of_image>")
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=16)
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny.FAST["gemma3_text"] | text,
        vision_config={"image_size": 32, "patch_size": 4, "vision_use_head": False, **_TOWER},
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def _gemma4(text):
    """With embeddings for each layer, as the small ones have. The large have use_bidirectional_attention="vision"."""
    tokenizer = _tokenizer(
        ["<|video|>"],
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
        audio_token="<|audio|>",
    )
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=_image_processor(
            "Gemma4ImageProcessor", patch_size=4, pooling_kernel_size=2, max_soft_tokens=70
        ),
        tokenizer=tokenizer,
        video_processor=_video_processor("Gemma4VideoProcessor"),
        chat_template=_template("<|image|>"),
    )
    per_layer = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4, "global_head_dim": 16}
    tower = {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2}
    config = AutoConfig.for_model(
        "gemma4",
        text_config=tiny.SLIDING | per_layer | text,
        vision_config={"position_embedding_size": 80, **tower, **_TOWER},
        boi_token_id=tokenizer.boi_token_id,
        eoi_token_id=tokenizer.eoi_token_id,
        image_token_id=tokenizer.image_token_id,
    )
    return config, processor


def _llava(text):
    tokenizer = _tokenizer(image_token="<image>")
    images = _image_processor("CLIPImageProcessor", size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<image>"),
    )
    config = AutoConfig.for_model(
        "llava",
        text_config={"model_type": "llama", **text},
        vision_config={"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16, **_TOWER},
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


_MAKERS = {
    "smolvlm": _smolvlm,
    "qwen3_vl": _qwen3_vl,
    "gemma3": _gemma3,
    "qwen3_5": _qwen3_5,
    "gemma4": _gemma4,
    "qwen2_5_vl": _qwen2_5_vl,
    "llava": _llava,
}
