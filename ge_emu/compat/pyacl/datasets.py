"""`acl` and `acl.mdl`: data buffers, tensor descs and datasets."""

import operator

from ge_emu.card.card import Card
from ge_emu.card.models.datasets import DataBuffer, ModelDataset, TensorDesc, item_bytes
from ge_emu.compat.pyacl.calls import ACL, MDL, Unsigned

ACL_DT_UNDEFINED = -1
ACL_FORMAT_UNDEFINED = -1


@ACL.getter(on_error=0)
def create_data_buffer(card: Card, address: Unsigned, size: Unsigned) -> int:
    return card.register(DataBuffer(address, size))


@ACL.call(cleans_up=True)
def destroy_data_buffer(card: Card, buffer: DataBuffer) -> None:
    card.unregister(buffer)


@ACL.call()
def update_data_buffer(card: Card, buffer: DataBuffer, address: Unsigned, size: Unsigned) -> None:
    buffer.address = address
    buffer.size = size


@ACL.getter(on_error=0)
def get_data_buffer_addr(card: Card, buffer: DataBuffer) -> int:
    return buffer.address


@ACL.getter(on_error=0)
def get_data_buffer_size(card: Card, buffer: DataBuffer) -> int:
    """The size, cut to the 32 bits that this older call has."""
    return buffer.size % 2**32


@ACL.getter(on_error=0)
def get_data_buffer_size_v2(card: Card, buffer: DataBuffer) -> int:
    return buffer.size


@ACL.getter(on_error=0)
def create_tensor_desc(card: Card, dtype: int, dims: list, format: int) -> int:
    return card.register(TensorDesc(dtype, tuple(map(operator.index, dims)), format))


@ACL.getter(on_error=None)
def destroy_tensor_desc(card: Card, desc: TensorDesc) -> None:
    desc.destroy(card)


@ACL.getter(on_error=ACL_DT_UNDEFINED)
def get_tensor_desc_type(card: Card, desc: TensorDesc) -> int:
    return desc.dtype_code


@ACL.getter(on_error=ACL_FORMAT_UNDEFINED)
def get_tensor_desc_format(card: Card, desc: TensorDesc) -> int:
    return desc.format_code


@ACL.getter(on_error=0)
def get_tensor_desc_size(card: Card, desc: TensorDesc) -> int:
    return desc.size


@ACL.getter(on_error=0)
def get_tensor_desc_element_count(card: Card, desc: TensorDesc) -> int:
    return desc.element_count


@ACL.getter(on_error=0)
def get_tensor_desc_num_dims(card: Card, desc: TensorDesc) -> int:
    return len(desc.dims)


@ACL.getter(on_error=-1)
def get_tensor_desc_dim(card: Card, desc: TensorDesc, axis: int) -> int:
    return desc.dim(axis)


@ACL.call(on_error=0)
def get_tensor_desc_dim_v2(card: Card, desc: TensorDesc, axis: int) -> int:
    return desc.dim(axis)


@ACL.getter(on_error=None)
def set_tensor_desc_name(card: Card, desc: TensorDesc, name: str) -> None:
    desc.name = name


@ACL.getter(on_error="")
def get_tensor_desc_name(card: Card, desc: TensorDesc) -> str:
    return desc.name


@ACL.getter(on_error=0)
def get_tensor_desc_by_index(card: Card, desc: TensorDesc, index: int) -> int:
    return desc.handle_at(index)


@ACL.getter(on_error=0)
def get_tensor_desc_address(card: Card, desc: TensorDesc) -> int:
    return desc.address


@ACL.call()
def set_tensor_shape_range(card: Card, desc: TensorDesc, ranges: list) -> None:
    if not all(isinstance(ends, list | tuple) for ends in ranges):
        raise TypeError(f"{card.call.name}: each range must be a list")
    desc.set_ranges([[operator.index(end) for end in ends] for ends in ranges])


@ACL.call(on_error=[])
def get_tensor_desc_dim_range(card: Card, desc: TensorDesc, axis: int, room: int) -> list[int]:
    return list(desc.dim_range(axis, room))


@ACL.call()
def set_tensor_const(card: Card, desc: TensorDesc, address: Unsigned, size: Unsigned) -> None:
    """Check a tensor's constant value. Only a single op would read it, and none is modelled."""
    card.host_span(address, size, "the constant")


@ACL.getter(on_error=0)
def data_type_size(card: Card, dtype: int) -> int:
    return item_bytes(dtype)


@MDL.getter(on_error=0)
def create_dataset(card: Card) -> int:
    return card.register(ModelDataset())


@MDL.call(cleans_up=True)
def destroy_dataset(card: Card, dataset: ModelDataset) -> None:
    dataset.destroy(card)


@MDL.call(on_error=0)
def add_dataset_buffer(card: Card, dataset: ModelDataset, buffer: DataBuffer) -> int:
    dataset.buffers.append(buffer.handle)
    return dataset.handle


@MDL.getter(on_error=0)
def get_dataset_num_buffers(card: Card, dataset: ModelDataset) -> int:
    return len(dataset.buffers)


@MDL.getter(on_error=0)
def get_dataset_buffer(card: Card, dataset: ModelDataset, index: int) -> int:
    return dataset.buffer_handle(index)


@MDL.call(on_error=0)
def set_dataset_tensor_desc(card: Card, dataset: ModelDataset, desc: TensorDesc, index: int) -> int:
    dataset.describe(card, index, desc)
    return dataset.handle


@MDL.getter(on_error=0)
def get_dataset_tensor_desc(card: Card, dataset: ModelDataset, index: int) -> int:
    return dataset.desc_handle(index)
