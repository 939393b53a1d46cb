import pytest
from cryptography.exceptions import InvalidTag

import ckptsync
from ckptsync.transport.sealing import Recipient, seal


def test_only_the_workers_that_a_token_was_sealed_for_can_read_it():
    workers, outsider, token = [Recipient(), Recipient()], Recipient(), "a sécret of some length"
    sealed = seal(token, [worker.public for worker in workers])
    assert [worker.open(sealed) for worker in workers] == [token, token]
    assert token.encode().hex()[:8] not in repr(sealed)
    with pytest.raises(ckptsync.SyncError, match="Restart the replica"):
        outsider.open(sealed)
    with pytest.raises(InvalidTag):
        outsider.open({outsider.public: sealed[workers[0].public]})
