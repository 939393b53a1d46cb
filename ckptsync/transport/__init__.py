"""Moving bytes between a publisher and its replicas."""

from ckptsync.transport.base import Dialer, Listener, Nobody
from ckptsync.transport.endpoint import Endpoint
from ckptsync.transport.zmq import ZmqDialer, ZmqListener

__all__ = ["Dialer", "Endpoint", "Listener", "dialer", "listen"]


def listen(endpoint: Endpoint) -> Listener:
    if endpoint.is_store:
        return Nobody(endpoint.address)
    if endpoint.is_ray:
        from ckptsync.transport.ray import RayListener

        return RayListener(endpoint)
    return ZmqListener(endpoint)


def dialer(endpoint: Endpoint) -> Dialer:
    """Makes a dialer for addresses of the endpoint's kind, guarded by its token."""
    if endpoint.is_ray:
        from ckptsync.transport.ray import RayDialer

        return RayDialer(endpoint.token)
    return ZmqDialer(endpoint)
