"""Example models, made with the builder. `resnet18` and `click_model` have trained weights."""

from ge_emu.models.click import click_model
from ge_emu.models.images import lenet, tsm_block, vgg
from ge_emu.models.resnet import resnet18
from ge_emu.models.text import beam_search_tail, text_cnn

__all__ = ["beam_search_tail", "click_model", "lenet", "resnet18", "text_cnn", "tsm_block", "vgg"]
