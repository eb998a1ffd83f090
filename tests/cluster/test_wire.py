import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from distgp.cluster import wire

types = st.sampled_from([np.bool_, np.int32, np.int64, np.float16, np.float32])
values = st.none() | st.integers(-1, 2**63) | st.text() | arrays(types, array_shapes(max_dims=2, min_side=0))


@pytest.fixture(scope="module")
def echo():
    return wire.serve("127.0.0.1", lambda message: message)


@given(message=st.lists(values, max_size=5))
def test_messages_arrive_as_they_were_sent(echo, message):
    with wire.connect(echo) as line:
        wire.send(line, message)
        answer = wire.receive(line)
    np.testing.assert_equal(answer, message)
    assert [getattr(value, "dtype", None) for value in answer] == [getattr(value, "dtype", None) for value in message]


def test_messages_may_be_strided_and_larger_than_any_buffer(echo):
    table = np.arange(6_000_000, dtype=np.float32).reshape(-1, 3)
    with wire.connect(echo) as line:
        wire.send(line, [table[:, :2], table])
        np.testing.assert_equal(wire.receive(line), [table[:, :2], table])


def test_nothing_is_answered_without_the_secret(echo):
    with wire.connect(echo._replace(secret=bytes(32))) as line, pytest.raises(ConnectionError):
        wire.send(line, ["rows"])
        wire.receive(line)
