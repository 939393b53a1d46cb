"""The diff that a user of `sparse_disk` has to write."""

import numpy as np
import torch

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def _where(mask: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.flatnonzero(mask.numpy()))  # faster on a CPU than torch.nonzero


def take_changes(new: torch.Tensor, old: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The flat indices and values at which `new` differs, bit for bit. Brings `old` up to date.

    It compares eight bytes at a time, and then the elements of only those words that differ.
    """
    integer = INTEGERS[new.element_size()]
    word = torch.int64 if new.nbytes % 8 == 0 else integer
    per_word = word.itemsize // integer.itemsize
    new_words, old_words = new.view(-1).view(word), old.view(-1).view(word)
    changed = _where(new_words != old_words)
    now, before = new_words.index_select(0, changed), old_words.index_select(0, changed)
    old_words.index_copy_(0, changed, now)
    within = _where((now ^ before).view(integer).bool()) if len(changed) else changed
    indices = changed.index_select(0, within >> (per_word.bit_length() - 1)) * per_word + (within & (per_word - 1))
    return indices.int(), now.view(integer).index_select(0, within).view(new.dtype)
