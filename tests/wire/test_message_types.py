"""Every stage decodes its input into typed messages."""

import importlib
import pkgutil
from types import get_original_bases
from typing import get_args, get_origin

import msgspec.inspect
import pytest

import gateline.stages
from gateline.stream.log import Record
from gateline.stream.processor import Processor


def iter_subclasses(base):
    for subclass in base.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def list_stage_processors():
    for module in pkgutil.walk_packages(gateline.stages.__path__, "gateline.stages."):
        importlib.import_module(module.name)
    return [cls for cls in iter_subclasses(Processor) if cls.__module__.startswith("gateline.")]


def get_message_types(processor_type):
    """Return the members of the union `M` in the base class `Processor[M]`."""
    (message_type,) = [
        get_args(base)[0]
        for cls in processor_type.__mro__
        for base in get_original_bases(cls)
        if get_origin(base) is Processor
    ]
    return list(iter_union_members(message_type))


def iter_union_members(annotation):
    annotation = getattr(annotation, "__value__", annotation)
    if get_origin(annotation) is type(int | str):
        for member in get_args(annotation):
            yield from iter_union_members(member)
    else:
        yield annotation


@pytest.mark.parametrize("processor_type", list_stage_processors(), ids=lambda cls: cls.__name__)
def test_no_processor_has_a_dict_or_any_as_its_message_type(processor_type):
    # A stage whose input external clients write gets the `Record`, to verify its signature.
    for message_type in set(get_message_types(processor_type)) - {Record}:
        assert isinstance(msgspec.inspect.type_info(message_type), msgspec.inspect.StructType)
