"""What `ignore=` names: tensors of the source, and settings of its config."""

import fnmatch
import itertools
import re
from collections.abc import Iterable

from ckptsync import limits
from ckptsync.errors import InputError
from ckptsync.source.names import without_wrappers

SETTING_PREFIX = "config."
_OUTER_WRAPPERS = r"(?:module\.|base_model\.model\.)*"


class Ignore:
    """The checked patterns of `ignore=`."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        checked = _checked(patterns)
        self.patterns = checked
        self._tensors = _compiled(checked, _OUTER_WRAPPERS)
        # A pattern for tensors, such as *norm*, must not waive a setting by chance.
        self._settings = _compiled([pattern for pattern in checked if pattern.startswith(SETTING_PREFIX)])
        self.whole_config = f"{SETTING_PREFIX}*" in checked

    def tensor(self, name: str) -> bool:
        """Whether a pattern matches a tensor's name, with or without its wrappers."""
        patterns = self._tensors
        return bool(patterns and (patterns.match(name) or patterns.match(without_wrappers(name))))

    def setting(self, key: str) -> bool:
        return bool(self._settings and self._settings.match(SETTING_PREFIX + key))

    def covers(self, name: str) -> bool:
        """Whether a pattern matches `name`, which may be that of a tensor, a module or a setting."""
        return self.tensor(name) or self.tensor(f"{name}.weight") or self.setting(name)


def _checked(patterns: object) -> list[str]:
    cure = 'ignore must be a pattern of names, or a list of them such as ["v_head.*"]'
    try:
        items = iter([patterns] if isinstance(patterns, str) else patterns)  # type: ignore[call-overload]
    except TypeError:
        raise InputError(f"{cure}, not {type(patterns).__name__}.") from None
    checked = []
    for pattern in itertools.islice(items, limits.TENSORS.most + 1):
        if not isinstance(pattern, str):
            raise InputError(f"{cure}, but it holds a value of type {type(pattern).__name__}.")
        checked.append(str.__str__(pattern))
        limits.NAME.check(len(checked[-1]), checked[-1])
    limits.TENSORS.check(len(checked), "ignore")
    return checked


def _compiled(patterns: list[str], prefix: str = "") -> re.Pattern[str] | None:
    return re.compile(f"{prefix}(?:{'|'.join(map(fnmatch.translate, patterns))})") if patterns else None
