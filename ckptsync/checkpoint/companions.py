"""The files that go into a store with a model's weights, such as its tokenizer.

Other people may read a store, and a model's folder may hold anything. So only files of known kinds are taken.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from ckptsync.checkpoint.config import CONFIG, FILE_NAME, MOST_FILES
from ckptsync.checkpoint.repos import Folder, Repo

FILES_BYTES = 64 << 20  # of them all. The largest are left out to stay within it.

_KNOWN = re.compile(
    r"""
      (generation|tokenizer|(video_)?(pre)?processor)_config\.json | chat_template\.\w+
    | (tokenizer|special_tokens_map|added_tokens|tekken|vocab)\.json | (vocab|merges)\.txt | .*\.(model|tiktoken)
    """,
    re.VERBOSE,
)
_AUTO_MAP = re.compile(rb'"auto_map"\s*:\s*\{[^}]*')
_NAMED_MODULE = re.compile(rb'"(\w+)\.\w+"')
_IMPORTED_MODULE = re.compile(rb"^\s*(?:from|import)\s+\.(\w+)", re.MULTILINE)


def companions_in(repo: Repo, config: dict[str, Any]) -> dict[str, bytes]:
    """Reads those files of a repo, but for config.json. Code is taken only if a config or other such code names it."""
    listed_sizes = {name: repo.size(name) for name in repo.names() if re.search(FILE_NAME, name)}
    sizes = {name: size for name, size in listed_sizes.items() if size}
    files, room = dict[str, bytes](), FILES_BYTES
    wanted = {name for name in sizes if _KNOWN.fullmatch(name)} | _code_in(CONFIG, json.dumps(config).encode())
    while left := [name for name in wanted - files.keys() if name in sizes and sizes[name] <= room]:
        if len(files) == MOST_FILES - 2:  # the rest is for the config, and ModelOpt's
            break
        name = min(left, key=lambda name: (sizes[name], name))
        files[name] = repo.read(name, 0, sizes[name])
        room -= sizes[name]
        wanted |= _code_in(name, files[name])
    return files


def _code_in(name: str, content: bytes) -> set[str]:
    """The Python files that a config's auto_map names, or that a Python file imports from beside itself."""
    modules = []
    if name.endswith(".py"):
        modules = _IMPORTED_MODULE.findall(content)
    elif name.endswith(CONFIG):
        modules = _NAMED_MODULE.findall(b"".join(_AUTO_MAP.findall(content)))
    return {f"{module.decode()}.py" for module in modules}


def companions_of_loaded(name: str, config: dict[str, Any]) -> dict[str, bytes]:
    """Reads those files for a model that transformers loaded from `name`. Of the Hub it asks only the local cache."""
    from huggingface_hub import try_to_load_from_cache

    if name and os.path.isfile(Path(name, CONFIG)):
        return companions_in(Folder(Path(name)), config)
    cached = try_to_load_from_cache(name, CONFIG) if re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", name) else None
    return companions_in(Folder(Path(cached).parent), config) if isinstance(cached, str) else {}
