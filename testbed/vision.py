"""These tiny random models read images, and transformers is their oracle."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

from evener.pipeline.images import ImagePart, image_tokens, is_image
from testbed.models.tiny import SPECIAL, TEMPLATE, byte_tokenizer

# What starts an image, stands for one of its tokens and ends it, from id 258 on.
_QWEN_MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
_GEMMA_MARKERS = ["<|image>", "<|image|>", "<image|>"]
START, PAD, END = range(258, 261)
VOCABULARY = 264
GEMMA_TOKENS = 70  # the fewest that its processor gives an image


@dataclass
class TinyVision:
    path: Path
    model: transformers.PreTrainedModel
    processor: object

    @property
    def is_gemma(self):
        return self.model.config.model_type == "gemma4"

    def embeddings(self, image):
        """Return the embeddings that transformers' own vision tower makes of the image."""
        with torch.inference_mode():
            return self.model.model.get_image_features(**self._inputs([image])).pooler_output[0]

    def parts(self, image):
        """Return the layout that Evener should give the image, as two `ImagePart`s.

        The first is the start marker with the grid of embeddings, and the second is the end marker.
        """
        if self.is_gemma:
            grid = ImagePart(_GEMMA_MARKERS[0], 1, len(self.embeddings(image)), True)
            return grid, ImagePart(_GEMMA_MARKERS[2])
        _, height, width = self._inputs([image])["image_grid_thw"][0].tolist()
        return ImagePart(_QWEN_MARKERS[0], height // 2, width // 2), ImagePart(_QWEN_MARKERS[2])

    def tokens(self, image):
        """Return the token ids that stand for the image in Evener's prompts, markers included."""
        ids = {marker[0]: [START] for marker in (_QWEN_MARKERS, _GEMMA_MARKERS)}
        return list(image_tokens(self.parts(image), image.tobytes(), lambda x: ids.get(x, [END])))

    def logits(self, tokens, images):
        """Run transformers' whole model on Evener's tokens, which hold these images in order."""
        ids = torch.tensor(np.where(is_image(tokens), PAD, tokens))[None]
        with torch.inference_mode():
            kinds = (ids == PAD).int()
            return self.model(
                input_ids=ids, mm_token_type_ids=kinds, **self._inputs(images)
            ).logits[0]

    def _inputs(self, images):
        inputs = dict(self.processor(images, return_tensors="pt"))
        inputs.pop("num_soft_tokens_per_image", None)
        return inputs


def make_tiny_vision(text, path):
    """Save at `path` a model that joins a random vision tower to `text`, and return it.

    `text` is a `Tiny` language model, whose vocabulary must have `VOCABULARY` tokens.
    """
    torch.manual_seed(0)
    text_config = copy.deepcopy(text.model.config)
    kind = text_config.model_type.removesuffix("_text")
    tower = {"hidden_size": 64, "intermediate_size": 96}
    if kind == "gemma4":
        text_config.use_bidirectional_attention = "vision"
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
        tower |= heads | {"num_hidden_layers": 2, "position_embedding_size": 256}
        settings = {"boi_token_id": START, "eoi_token_id": END}
        processor = transformers.Gemma4ImageProcessorPil(max_soft_tokens=GEMMA_TOKENS)
    else:
        tower |= {"depth": 2, "num_heads": 2, "num_position_embeddings": 64}
        tower |= {"out_hidden_size": text_config.hidden_size}
        settings = {"vision_start_token_id": START, "vision_end_token_id": END}
        half = [0.5] * 3
        processor = transformers.Qwen2VLImageProcessorPil(
            patch_size=16, image_mean=half, image_std=half
        )
    config = transformers.AutoConfig.for_model(
        kind, text_config=text_config, vision_config=tower, image_token_id=PAD, **settings
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(0, weight[0].numel() ** -0.5)
    model.model.language_model.load_state_dict(text.model.model.state_dict())
    model.save_pretrained(path)
    processor.save_pretrained(path)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(_GEMMA_MARKERS if kind == "gemma4" else _QWEN_MARKERS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=TEMPLATE
    ).save_pretrained(path)
    return TinyVision(path, model, processor)
