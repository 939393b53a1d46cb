"""Moving bytes between a publisher and its replicas."""

from ckptsync.transport.base import Link, Listener
from ckptsync.transport.endpoint import Endpoint
from ckptsync.transport.zmq import ZmqLink, ZmqListener

__all__ = ["Endpoint", "Link", "Listener", "dial", "listen"]


def listen(endpoint: Endpoint) -> Listener:
    return ZmqListener(endpoint)


def dial(endpoint: Endpoint) -> Link:
    return ZmqLink(endpoint)
