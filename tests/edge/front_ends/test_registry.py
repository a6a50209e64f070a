"""Test that every registered front end implements exactly one of the two interfaces."""

from typing import get_args

import pytest

from edge.front_ends.registry import AnyFrontEnd
from edge.front_ends.streaming import StreamingFrontEnd
from edge.front_ends.windowed import WindowedFrontEnd

pytestmark = pytest.mark.parametrize("front_end_type", get_args(AnyFrontEnd))


def test_front_end_is_either_windowed_or_streaming(front_end_type):
    is_windowed = issubclass(front_end_type, WindowedFrontEnd)
    is_streaming = issubclass(front_end_type, StreamingFrontEnd)
    assert is_windowed != is_streaming


def test_front_end_implements_every_abstract_member(front_end_type):
    # msgspec's metaclass does not enforce `abstractmethod`.
    abstract_names = [
        name
        for name in dir(front_end_type)
        if getattr(getattr(front_end_type, name), "__isabstractmethod__", False)
    ]
    assert abstract_names == []
