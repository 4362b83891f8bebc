"""The keys under which samples are stored. They follow the bytes of the source files, and not their paths."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from gpuload.cache.disk import blob
from gpuload.cache.disk.format_1_changes import Format1Changes
from gpuload.cache.disk.hashes import KnownHashes
from gpuload.cache.disk.jobs import OwnJob
from gpuload.cache.disk.store import Store, formats_in
from gpuload.cache.fingerprint import digest, digest_for_any_rank
from gpuload.cache.identity import Identifier, Identity, file_state
from gpuload.core.memory import cores
from gpuload.core.threads import shared_map
from gpuload.primitives.items import Key
from gpuload.primitives.steps import Placed

_KEPT_IDENTITIES = 4096


@dataclass(frozen=True)
class Recipe:
    """What, beside the sample itself, decides an entry (`digest`) and its label index (`index`, if there is one).

    Format 1 told the ranks' own GPUs apart, in `format_1_digest`. `other_gpus` are the others that the head names.
    """

    digest: str
    format_1_digest: str
    format_1_changes: Format1Changes
    other_gpus: frozenset[str]
    names: list[str]
    index: str | None
    index_positions: list[tuple[int, ...]]

    @classmethod
    def of(cls, head: Sequence[Placed], indexers: Sequence[Placed], settings: object, place: torch.device) -> Recipe:
        index = digest([placed.step.arguments for placed in indexers]) if indexers else None  # type: ignore[attr-defined]
        steps = list(map(tuple, head)), settings
        for_any_rank, other_gpus = digest_for_any_rank(steps, place)
        names, positions = [placed.step.name for placed in head], [placed.position for placed in indexers]
        return cls(for_any_rank, digest(steps), Format1Changes(head), other_gpus, names, index, positions)


def generation_of(folder: Path, recipe: str) -> int:
    """How often the entries of a recipe have been given up."""
    return len(list(folder.glob(f"outdated/{recipe}.*")))


def entry_key(recipe: str, generation: int, sample: str, index: str | None = "") -> str:
    return xxhash.xxh3_128_hexdigest(f"{recipe} {generation} {sample} {index}".encode())


class Keys:
    """Works out a sample's key at its first use, and adds it to this job's list in the folder.

    A sample keeps the key that it had before it was decoded, even if its files change during the run.
    """

    def __init__(self, store: Store, data: Sequence[Any], identify: Identifier, recipe: Recipe) -> None:
        self.folder = store.folder
        self._store, self._data, self._identify, self._recipe = store, data, identify, recipe
        self._has_format_1 = 1 in formats_in(store.folder)
        self._recent = lru_cache(_KEPT_IDENTITIES)(lambda sample: identify(data[sample]))
        # The digests of each sample, by its files' states and by their bytes. The rest is not worth the memory.
        self._by_state, self._by_content = np.zeros((2, len(data)), "S32")
        self._is_format_1 = np.zeros(len(data), bool)
        self._generations = {name: generation_of(self.folder, name) for name in (recipe.digest, recipe.format_1_digest)}
        self._job = OwnJob(store.folder, recipe.digest)
        self._hashes = KnownHashes(store.folder, len(data))
        # How many samples have a key, and which will; rows that share an entry need only one.
        self._listed, self.needed = 0, np.arange(len(data))
        self._guard = threading.Lock()
        _in_this_process.add(self)

    def identity(self, sample: int) -> Identity:
        identity = self._recent(sample)
        self._by_state[sample] = self._by_state[sample] or identity.digest
        return identity._replace(digest=self._by_state[sample].decode())

    def source_hash(self, identity: Identity) -> str | None:
        """The hash of a sample's files, if it has any and they can be read."""
        with suppress(OSError):  # decoding names the cause
            return self._hashes.of(identity.files) if identity.files else None
        return None

    def is_unchanged(self, sample: int) -> bool:
        """Whether the files are still those that the key stands for. If not, what was decoded must not be stored."""
        identity = self._recent(sample)
        is_same = identity.digest == self._by_state[sample].decode() or not identity.files
        return is_same and all(file_state(state[0]) == state for state in identity.files)

    def _key(self, sample: int, is_format_1: bool, of_index: bool) -> str:
        recipe = self._recipe.format_1_digest if is_format_1 else self._recipe.digest
        own = (self._by_state if is_format_1 else self._by_content)[sample].decode()
        return entry_key(recipe, self._generations[recipe], own, self._recipe.index if of_index else "")

    def __call__(self, sample: int, of_index: bool = False) -> str:
        if not self._by_content[sample]:
            self._work_out(sample)
        return self._key(sample, self._is_format_1[sample], of_index)

    def _still_serves(self, sample: int, key: str) -> bool:
        """Whether an entry of format 1 holds what the head gives today."""

        def stored() -> dict[Key, Any]:
            with self._store.reading(key) as reading:
                if reading is None:
                    raise blob.Damaged(key, "it has gone")
                return blob.read_header(key, reading.data, torch.device("cpu")).values

        try:
            return not self._recipe.format_1_changes.affect(self._data[sample], stored)
        except blob.Damaged:  # reading it finds that too, and writes it anew
            return True

    def _work_out(self, sample: int) -> None:
        identity = self.identity(sample)
        has_format_1 = self._has_format_1 and self._store.has(old := self._key(sample, True, False))
        is_format_1 = has_format_1 and self._still_serves(sample, old)
        source_hash = None if is_format_1 else self.source_hash(identity)
        own = identity.digest if source_hash is None else self._identify.by_content(identity, source_hash)
        if has_format_1 and not is_format_1 and source_hash is None:  # with no files, both formats have one key
            own = digest((own, "rebuilt"))
        with self._guard:
            if not self._by_content[sample]:
                self._is_format_1[sample], self._by_content[sample] = is_format_1, own
                self._job.add(self(sample), *([self(sample, of_index=True)] if self._recipe.index else []))
                self._listed += 1
                if self._listed == len(self.needed):
                    self._job.complete()

    def list_all(self) -> None:
        """Completes this job's list. A lazy sequence is not read for that, so its whole recipe stays protected."""
        if isinstance(self._data, list | tuple):
            shared_map(self, self.needed[self._by_content[self.needed] == b""].tolist(), cores())

    def outdate(self) -> None:
        """Gives up every entry of this head, here and in later runs."""
        with self._guard:
            for recipe, generation in self._generations.items():
                with suppress(OSError):
                    (self.folder / "outdated").mkdir(exist_ok=True)
                    (self.folder / "outdated" / f"{recipe}.{generation}").touch()
                self._generations[recipe] += 1
            self._job, self._listed = OwnJob(self.folder, self._recipe.digest), 0
            self._by_content[:] = b""


_in_this_process: weakref.WeakSet[Keys] = weakref.WeakSet()


def list_all_in(folder: Path) -> None:
    """Has each dataset of this process that uses `folder` list all of its entries, so that the rest can be evicted."""
    for keys in list(_in_this_process):
        if keys.folder == folder:
            keys.list_all()
