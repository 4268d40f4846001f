"""Example models, made with the builder. All but `resnet18` have seeded random weights."""

from ge_emu.models.images import lenet, tsm_block, vgg
from ge_emu.models.resnet import resnet18
from ge_emu.models.text import beam_search_tail, text_cnn

__all__ = ["beam_search_tail", "lenet", "resnet18", "text_cnn", "tsm_block", "vgg"]
