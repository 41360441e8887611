"""Made-up images for a Hugging Face model of text and vision, with no processor."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_impl.harness.errors import UsageError, brief

_SIDE = 896  # pixels, for a model that takes any size


class Images(NamedTuple):
    """What one image is to a model."""

    shape: tuple[int, ...]  # of its `pixel_values`
    grid: list[int] | None  # of its patches, if they come as rows
    tokens: int
    token: int  # what stands for it in the text
    marks: list[str]  # the arguments that say which tokens those are

    def added_to(self, text: Tensor, count: int) -> dict[str, Tensor]:
        """The model's inputs, with `count` images at the start of each row of `text`."""
        span = self.tokens + 1  # a token of text parts two images
        if count * span > text.size(1):
            raise UsageError(f"these images take {count * span:,} tokens: give a longer --seq-len")
        places = torch.arange(text.size(1)).expand_as(text)
        is_image = (places < count * span) & (places % span > 0)
        text = text.masked_fill(text == self.token, 0 if self.token else 1)
        inputs = {
            "input_ids": text.masked_fill(is_image, self.token),
            "pixel_values": torch.empty(len(text) * count * self.shape[0], *self.shape[1:]),
        }
        if self.grid is not None:
            inputs["image_grid_thw"] = torch.tensor([self.grid] * (len(text) * count))
        return inputs | {name: is_image.long() for name in self.marks}


def takes_images(model: Any) -> bool:
    """Whether it has a place in its text for images."""
    return getattr(getattr(model, "config", None), "image_token_id", None) is not None


def images_for(model: Any) -> Images:
    """`model` is on the meta device."""
    if not takes_images(model):
        raise UsageError("--images is for a Hugging Face model of text and vision")
    accepted = inspect.signature(model.forward).parameters
    marks = [name for name in ("mm_token_type_ids", "token_type_ids") if name in accepted]
    try:
        shape, grid, tokens = (_in_patches if "image_grid_thw" in accepted else _whole)(model)
    except Exception as error:
        raise UsageError(
            f"cannot make up images for a {type(model).__name__} ({brief(error)}): write a Job"
        ) from error
    return Images(shape, grid, tokens, model.config.image_token_id, marks)


def _in_patches(model: Any) -> tuple[tuple[int, ...], list[int], int]:
    vision = model.config.vision_config
    merged = _SIDE // (vision.patch_size * vision.spatial_merge_size)
    side = merged * vision.spatial_merge_size
    width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return (side**2, width), [1, side, side], merged**2


def _whole(model: Any) -> tuple[tuple[int, ...], None, int]:
    size = model.config.vision_config.image_size
    shape = 1, 3, *((size, size) if isinstance(size, int) else size)
    with torch.device("meta"), torch.no_grad():
        [features] = model.base_model.get_image_features(torch.empty(shape)).pooler_output
    return shape, None, features.shape[:-1].numel()
