"""Dynamic AIPP: a set of settings, and the calls that hand it to a model."""

import enum
from collections.abc import Sequence
from typing import TypeVar

from ge_emu.ascend_files.aipp_parameters import AippParameters
from ge_emu.base.errors import GeError
from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code
from ge_emu.card.handles import Handle
from ge_emu.card.mistakes import Mistake
from ge_emu.card.models.datasets import ModelDataset
from ge_emu.card.models.loading import find_model
from ge_emu.card.models.offline_model import OfflineModel, dynamic_aipp_op
from ge_emu.op_defs.aipp import MATRIX, NV12, SIDES, XRGB, each_channel
from ge_emu.op_defs.dynamic_aipp import records

Number = TypeVar("Number", int, float)

NO_INDEX = 2**32 - 1
INPUT_FORMATS = {1: NV12, 2: XRGB, 3: "RGB888_U8", 4: "YUV400_U8"}  # by aclAippInputFormat


class AippType(enum.IntEnum):
    """What an input has to do with AIPP. The numbers are AscendCL's."""

    WITHOUT = 0
    STATIC = 1
    DYNAMIC = 2
    SETTINGS = 3  # it holds the settings of another input's dynamic AIPP


class AippSet(Handle):
    """The settings of dynamic AIPP for one batch. Each is checked as it is set.

    A `switch` is 0 or 1, and the values after it count only if it is 1. A `sample` is an index in
    the batch.
    """

    noun = "AIPP set"

    def __init__(self, batch: int) -> None:
        try:
            self.parameters = AippParameters(batch)
        except GeError as error:
            raise AclError(Code.INVALID_PARAM, Mistake.BAD_AIPP_SETTING, error=error) from None

    def _set(self, sample: int | None = None, **fields: object) -> None:
        try:
            self.parameters.set(sample, **fields)
        except GeError as error:
            raise AclError(Code.INVALID_PARAM, Mistake.BAD_AIPP_SETTING, error=error) from None

    def set_input_format(self, code: int) -> None:
        if code not in INPUT_FORMATS:
            raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_AIPP_FORMAT, format=code)
        self._set(input_format=INPUT_FORMATS[code])

    def set_source_size(self, width: int, height: int) -> None:
        self._set(src_image_size_w=width, src_image_size_h=height)

    def set_rbuv_swap(self, switch: int) -> None:
        self._set(rbuv_swap_switch=switch)

    def set_ax_swap(self, switch: int) -> None:
        self._set(ax_swap_switch=switch)

    def set_colour_conversion(
        self,
        switch: int,
        matrix: Sequence[int],
        output_bias: Sequence[int],
        input_bias: Sequence[int],
    ) -> None:
        """Set the 3 x 3 matrix, given row by row, and its biases."""
        fields = {"csc_switch": switch}
        if switch:
            fields |= dict(zip(MATRIX, matrix))
            fields |= _by_channel("output_bias", output_bias)
            fields |= _by_channel("input_bias", input_bias)
        self._set(None, **fields)

    def set_crop(
        self, sample: int, switch: int, left: int, top: int, width: int, height: int
    ) -> None:
        fields = {"crop": switch}
        if switch:
            fields |= {"load_start_pos_w": left, "load_start_pos_h": top}
            fields |= {"crop_size_w": width, "crop_size_h": height}
        self._set(sample, **fields)

    def set_padding(
        self, sample: int, switch: int, top: int, bottom: int, left: int, right: int
    ) -> None:
        fields = {"padding": switch}
        if switch:
            fields |= dict(zip(SIDES, (top, bottom, left, right)))
        self._set(sample, **fields)

    def set_resize(self, sample: int, switch: int) -> None:
        """Record the switch alone. A card takes it, and refuses the settings once they are used."""
        self._set(sample)  # for its check of the index
        _, samples = records(self.parameters.array)
        samples["resize"][sample] = bool(switch)

    def set_mean(self, sample: int, values: Sequence[int]) -> None:
        self._set(sample, **_by_channel("mean_chn", values))

    def set_min(self, sample: int, values: Sequence[float]) -> None:
        self._set(sample, **_by_channel("min_chn", values))

    def set_variance_reciprocal(self, sample: int, values: Sequence[float]) -> None:
        self._set(sample, **_by_channel("var_reci_chn", values))


def _by_channel(stem: str, values: Sequence[Number]) -> dict[str, Number]:
    return dict(zip(each_channel(stem, len(values)), values))


def aipp_type(offline: OfflineModel, index: int) -> tuple[AippType, int]:
    """An input's type and, for dynamic AIPP, the index of its settings; else `NO_INDEX`."""
    ports = offline.dataset_inputs
    if not 0 <= index < len(ports):
        raise AclError(Code.INVALID_PARAM, Mistake.NO_SUCH_PORT, "input", index=index)
    port = ports[index]
    if port.aipp_settings:
        return AippType.DYNAMIC, [other.name for other in ports].index(port.aipp_settings)
    if any(other.aipp_settings == port.name for other in ports):
        return AippType.SETTINGS, NO_INDEX
    return AippType.STATIC if port.has_aipp else AippType.WITHOUT, NO_INDEX


def check_settings(offline: OfflineModel, image_index: int, parameters: AippParameters) -> None:
    """Refuse settings that do not give what the model takes. With gears, that is the largest."""
    op = dynamic_aipp_op(offline.compiled, image_index)
    port = offline.inputs[image_index]
    code = Code.INVALID_PARAM
    if parameters.batch != op.sizes[0]:
        batch = parameters.batch
        raise AclError(code, Mistake.WRONG_AIPP_BATCH, port.name, batch=batch, expected=op.sizes[0])
    try:
        op.static_aipps(parameters.array, port.size)
    except GeError as error:
        raise AclError(code, Mistake.AIPP_DOES_NOT_FIT, port.name, error=error) from None


def write_settings(
    card: Card, model_id: int, dataset: ModelDataset, settings_index: int, aipp: AippSet
) -> None:
    """Copy the settings into the input that holds them."""
    offline = find_model(card, model_id).offline
    kind, _ = aipp_type(offline, settings_index)
    if kind is not AippType.SETTINGS:
        raise AclError(Code.INVALID_PARAM, Mistake.NOT_THE_AIPP_INPUT, index=settings_index)
    name = offline.inputs[settings_index].name
    image_index = [port.aipp_settings for port in offline.inputs].index(name)
    check_settings(offline, image_index, aipp.parameters)
    subject = "the buffer for AIPP's settings"
    dataset.write_setting(card, settings_index, aipp.parameters.array, subject)


def write_settings_of_image(
    card: Card, model_id: int, dataset: ModelDataset, image_index: int, aipp: AippSet
) -> None:
    """Do `write_settings`, given the index of the image that they are for."""
    kind, settings_index = aipp_type(find_model(card, model_id).offline, image_index)
    if kind is not AippType.DYNAMIC:
        raise AclError(Code.FAILURE, Mistake.NO_DYNAMIC_AIPP, index=image_index)
    write_settings(card, model_id, dataset, settings_index, aipp)
