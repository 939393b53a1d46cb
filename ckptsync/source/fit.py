"""Which of the served models a source fits, as far as it has been read."""

from collections.abc import Callable, Collection, Iterable, Mapping

from ckptsync.errors import InputError, SyncError
from ckptsync.source.catalog import Catalog, Crew
from ckptsync.source.shard import ServedShard
from ckptsync.weights.slice import Slice

Covered = dict[Catalog, set[str]]  # for each model, the names that a source holds or that are made of those


class Fit:
    """The served models that one source still fits.

    A model drops out at its first refusal, and the others go on. The last one's refusal is raised.
    """

    def __init__(self, catalog: Catalog, replicas: Iterable[Crew] = ()) -> None:
        """Without `replicas`, all layouts count as one model."""
        self.whole = self.catalog = catalog  # the second has only the models that are left
        self.models = catalog.models(tuple(replicas))
        self.sharded: frozenset[str] = frozenset()  # once the source is read: the served names that it had shards of
        self._reasons: dict[bytes, str] = {}
        self._at_start = catalog

    def start_reading(self) -> None:
        """Notes the models that are left now. Nothing is encoded for the others."""
        self._at_start = self.catalog

    @property
    def unfit(self) -> dict[bytes, str]:
        """Why each layout has dropped out. A pipeline stage that is also in a model that fits has not."""
        return {key: reason for key, reason in self._reasons.items() if key not in self.catalog.layouts}

    def refuse(self, model: Catalog, error: SyncError) -> None:
        if self.models == [model]:
            raise _anew(error) from error.__cause__
        self._reasons |= dict.fromkeys(model.layouts, str(error))
        self.models = [other for other in self.models if other is not model]
        self.catalog = self.whole.narrowed(key for other in self.models for key in other.layouts)

    def check(self, check: Callable[[Catalog], object]) -> None:
        """Calls it on each model, and drops those for which it raises."""
        for model in self.models:
            try:
                check(model)
            except SyncError as error:
                self.refuse(model, error)

    def check_shape(self, shard: ServedShard) -> None:
        if len(self.models) == 1:
            return self.catalog.check_shape(shard.name, shard.shape)
        self.check(lambda model: model.check_shape(shard.name, shard.shape))

    def tiles(self, name: str) -> list[Slice]:
        """The tensor's tiles that the remaining models want."""
        return self.whole.tiles(name, self.catalog)

    def wants(self, piece: Slice) -> bool:
        """Whether a slice that was wanted at first, or a part of one, still is."""
        return self.catalog is self.whole or self.catalog.wants(piece)

    def blame(self, name: str, piece: Slice, error: SyncError) -> None:
        """Refuses the models for which the source's `name` could not be made into `piece`."""
        under = name if name in self.whole.tied else piece.name
        for model in self.models:
            if model is self.whole or model.wants(piece, under):
                self.refuse(model, error)

    def take_over(self, unfit: Mapping[bytes, str], preface: str = "") -> None:
        """Drops the models that another rank has refused, or the version that a partial update builds on."""
        for model in self.models:
            if reasons := [unfit[key] for key in model.layouts if key in unfit]:
                self.refuse(model, InputError(preface + reasons[0].removeprefix(preface)))

    def cover(self, names: set[str], converted: set[str]) -> Covered:
        """What all of a source's names cover of each model. `converted` are the weights that it has unquantized."""
        covered: Covered = {}
        self.check(lambda model: covered.setdefault(model, model.covered_by(names, converted)))
        return covered

    def check_complete(self, covered: Covered, partial: bool) -> None:
        if not partial:
            self.check(lambda model: model.check_complete(covered[model]))
        elif self.models != [self._at_start]:
            self.check(lambda model: _check_untied(model, self._at_start, covered[model]))


def _anew(error: SyncError) -> SyncError:
    """A copy without the traceback, whose frames would keep a whole version alive until a garbage collection."""
    return type(error)(*error.args)


def _check_untied(model: Catalog, whole: Catalog, names: Collection[str]) -> None:
    """Refuses a model that keeps two tensors apart, if a partial update has just one and another model ties them.

    Models share the bytes of a slice, so the tied name has filled it for both.
    """
    for name in whole.tied.intersection(names):
        for piece in whole.wanted.get(name, ()):
            if piece.name not in names and model.wants(piece) and not model.wants(piece, name):
                raise InputError(f"Only other replicas tie {name} to {piece.name}. Publish the two together.")
