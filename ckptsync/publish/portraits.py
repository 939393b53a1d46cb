"""What the lead knows of the whole model, for a store and for `ckptsync export`."""

import os
import weakref
from collections.abc import Callable

from torch import nn

from ckptsync.errors import InputError, describe
from ckptsync.publish.update import Update
from ckptsync.source.ignore import Ignore
from ckptsync.source.like import Like, Origin, describes_itself, like_of, like_replica
from ckptsync.transport.messages import Begin, Portrait, Refused
from ckptsync.weights.layout import Layout


class Portraits:
    def __init__(self, like: Origin | None) -> None:
        self._like = like
        self._stored: Like | None = None
        self._source: Callable[[], Origin | None] = lambda: None  # the last that may have a config
        self._ignore = Ignore()

    def read_like(self) -> None:
        if self._like is not None:
            self._stored, self._like = like_of(self._like, self._ignore), None

    def see(self, source: object, ignore: Ignore) -> None:
        if isinstance(source, nn.Module):
            self._source, self._ignore = weakref.ref(source), ignore
        elif isinstance(source, str | os.PathLike):
            self._source = lambda: source

    def to_store(self, crews: list[tuple[Layout, ...]]) -> Like:
        """The model that a store holds: the user's `like`, or else the first replica's, or else the source's."""
        source = self._source()
        if self._stored is None and crews:
            self._stored = like_replica(crews[0], source, self._ignore)
        elif self._stored is None:
            if source is None or not describes_itself(source, self._ignore):
                raise InputError(
                    "There is no replica to ask for the format, and this source has no transformers config. Open the "
                    "Publisher with like=, which takes the served model's folder or Hub id, or a plain target module. "
                    "Nothing was stored."
                )
            self._stored = like_of(source, self._ignore)
        return self._stored

    def answer(self, update: Update | None) -> Portrait | Refused:
        """Describes an update to `ckptsync export`, or says why not. It runs on the loop's thread."""
        if update is None:
            return Refused("It has published nothing yet.")
        if update.catalog.slots:
            return Refused(
                "Its replicas were started with --enable-lora, and a checkpoint has no room for their adapter. "
                "Save the model in the trainer, with save_pretrained()."
            )
        layouts = update.catalog.layouts
        crews = [crew for crew in update.terms.crews if not any(key in update.unfit for key in crew)]
        try:
            if self._stored and (self._stored.layout.key,) in crews:
                like = self._stored
            else:
                like = like_replica((layouts[key] for key in crews[0]), self._source(), self._ignore)
        except Exception as error:  # the trainer's module or folder may have changed in any way
            return Refused(f"It cannot describe its model: {describe(error)}")
        return Portrait(update.version, Begin(0, update.serial, update.senders), like.layout, like.files)
