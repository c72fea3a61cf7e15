"""Other libraries in the process bring their own protobuf, Abseil and libzmq."""

import pytest

from ranks import launch

pytestmark = pytest.mark.slow
OTHERS = ["torch", "tensorflow", "google.protobuf.descriptor_pb2", "grpc", "zmq"]
SUM = """
import numpy, zmq
zmq.Context().socket(zmq.PAIR).close()
with thresher.Server(metrics_listen=None) as shard:
    client = thresher.Client(servers=shard.address, tensors={"v": 2}, density=0.5)
    client.all_reduce(values := numpy.array([1, 2], "f"))
    print(values)
"""


@pytest.mark.parametrize("modules", [["thresher", *OTHERS], [*OTHERS, "thresher"]])
def test_any_import_order_works(modules):
    assert launch("-c", f"import {', '.join(modules)}\n{SUM}") == "[0. 2.]\n"
