"""One dataset's samples on disk: finds them, reads windows of them, and has them written."""

from __future__ import annotations

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuload.cache.disk import blob
from gpuload.cache.disk.blob import PASSED, Damaged, Header, Picture
from gpuload.cache.disk.codec import Unstorable
from gpuload.cache.disk.images import Changed, StoredImage
from gpuload.cache.disk.keys import Keys, Recipe
from gpuload.cache.disk.store import Store, claims_in
from gpuload.cache.disk.writer import Encoded, Writer
from gpuload.cache.entries import ADDRESS, EXTENT, FORMAT, PACKED_BYTES, PALETTE, Entries, Structure, Tier
from gpuload.cache.identity import Identifier, Identity, with_texts_replaced
from gpuload.cache.packing import pack_slab
from gpuload.core.dtypes import DTYPES
from gpuload.core.sizes import aligned
from gpuload.primitives.history import as_meta
from gpuload.primitives.items import Key, unpacked
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Hidden
from gpuload.primitives.volume import Setting

log = logging.getLogger("gpuload")

_FORMS = {"dict": dict, "tuple": tuple, "list": list, None: None}
_KEPT_OPEN = 256
# An entry has this in place of the number of the GPU that it was built on, since any rank may read it.
_OWN_GPU = "own GPU"


class _Opened(NamedTuple):
    header: Header
    images: dict[Key, StoredImage]


class DiskTier:
    """A sample's label index is an entry of its own, so that a change to the tail leaves the sample's entry alone."""

    def __init__(
        self,
        store: Store,
        budget: int | None,
        data: Sequence[Any],
        identify: Identifier,
        recipe: Recipe,
        setting: Setting,
    ) -> None:
        self.key = Keys(store, data, identify, recipe)
        self.store, self.writer = store, Writer(store, budget)
        self._data, self._recipe, self._setting = data, recipe, setting
        self._claimed: dict[int, str] = {}
        self._opened: OrderedDict[str, _Opened] = OrderedDict()
        self._distrusted: set[str] = set()
        self._guard = threading.Lock()
        # Bytes of each sample's entry and of its index, as far as they have been seen.
        self.sizes = np.zeros((2, len(data)), np.int64)
        # Bytes that each would take in memory, once it has been found complete.
        self.footprints = np.zeros(len(data), np.int64)

    def identity(self, sample: int) -> Identity:
        return self.key.identity(sample)

    def outdate(self) -> None:
        """Gives up every entry of this head, here and in later runs."""
        self.key.outdate()
        self.sizes[:] = self.footprints[:] = 0

    def claim(self, sample: int) -> bool:
        """Returns False while someone else is building the sample."""
        key = self.key(sample)
        if not self.writer.prepare():
            return True
        if is_taken := claims_in(self.store.folder).take(key):
            self._claimed[sample] = key
        return is_taken

    def release(self, sample: int) -> None:
        claims_in(self.store.folder).release(self._claimed.pop(sample, ""))

    def discard(self, fault: Damaged) -> None:
        with self._guard:
            self._opened.pop(fault.key, None)
            is_news = not isinstance(fault, Changed) and fault.key not in self._distrusted
            if is_news:
                self._distrusted.add(fault.key)
        if is_news:
            log.warning("Rebuilding the damaged cache entry %s in %s: %s", fault.key, self.store.folder, fault)

    def _open(self, key: str) -> _Opened | None:
        with self._guard:
            if key in self._opened:
                self._opened.move_to_end(key)
                return self._opened[key]
        with self.store.reading(key) as reading:
            if reading is None or key in self._distrusted:
                return None
            try:
                header = blob.read_header(key, reading.data, self._setting.device.place)
            except Damaged as fault:
                self.discard(fault)
                return None
        images = {
            name: StoredImage.of(self.store, key, reading.version, offset, header.values[name])
            for name, offset in header.offsets.items()
        }
        with self._guard:
            self._opened[key] = opened = _Opened(header, images)
            if len(self._opened) > _KEPT_OPEN:
                self._opened.popitem(last=False)
        return opened

    def _as_here(self, header: Header, identity: Identity) -> dict[Key, Any]:
        """An entry's values, with this list's paths and passed values and this rank's GPU in them."""
        then = header.about.get("paths")
        moved = dict(zip(then, identity.path_texts(), strict=False)) if then else {}
        moved, values = {old: new for old, new in moved.items() if old != new}, {}
        for key, value in header.values.items():
            if isinstance(value, Picture):
                traits, meta, place = value.traits, value.meta, value.traits.deliver or ""
                if place == _OWN_GPU or (place.startswith("cuda:") and place not in self._recipe.other_gpus):
                    traits = traits._replace(deliver=str(self._setting.device.place))
                value = value._replace(traits=traits, meta=meta._replace(source=moved.get(meta.source, meta.source)))
            elif moved:
                value = with_texts_replaced(value, moved)
            values[key] = identity.passed.get(key) if value is PASSED else value
        return values

    def look_up(self, sample: int, with_index: bool = True) -> tuple[Entries, bool] | None:
        """Returns the sample's entry, which stays on disk, and whether it has every index that the tail needs."""
        main = self._open(self.key(sample))
        if main is None:
            return None
        values = self._as_here(main.header, self.identity(sample))
        images = dict(main.images)
        index = self._open(self.key(sample, of_index=True)) if with_index and self._recipe.index else None
        if index is not None and not self._join_index(index, values, images):
            self.discard(Damaged(self.key(sample, of_index=True), "its counts do not fit its words"))
            index = None
        self.sizes[:, sample] = main.header.nbytes, 0 if index is None else index.header.nbytes

        entries = Entries.blank(1, len(values))
        for column, (key, value) in enumerate(values.items()):
            if isinstance(value, Picture):
                cell = entries.cells[0, column]
                cell[FORMAT], cell[EXTENT] = DTYPES.index(value.format), value.extent
                cell[PACKED_BYTES], cell[PALETTE] = value.packed_bytes, value.palette
                entries.stored[0, column] = images[key]
                value = value.meta if value.meta.source else value.meta._replace(source=self._setting.describe(sample))
            entries.values[0, column] = value
        traits = tuple(value.traits if isinstance(value, Picture) else None for value in values.values())
        form = _FORMS[main.header.form] if main.header.form in _FORMS else unpacked(self._data[sample])[0]
        entries.structures[0], entries.tiers[0] = Structure.of(form, tuple(values), traits), Tier.DISK
        is_complete = index is not None or self._recipe.index is None
        sizes = (aligned(value.nbytes) for value in values.values() if isinstance(value, Picture))
        self.footprints[sample] = is_complete * max(1, sum(sizes))
        return entries, is_complete

    def _join_index(self, index: _Opened, values: dict[Key, Any], images: dict[Key, StoredImage]) -> bool:
        fields = dict(index.header.values)
        for number in range(len(self._recipe.index_positions)):
            words, counts = fields.get((number, "words")), fields.get((number, "counts"))
            is_table = isinstance(counts, np.ndarray) and counts.dtype == np.int64 and counts.ndim == 2
            if not (isinstance(words, Picture) and is_table and 0 <= counts.min() <= counts.sum() <= words.extent[2]):  # type: ignore[union-attr]
                return False
        for key in fields.pop("consumed", ()):
            values.pop(key, None)
        for name, value in fields.items():
            key = Hidden(self._recipe.index_positions[name[0]], name[1])  # type: ignore[index]
            values[key] = value
            if name in index.images:
                images[key] = index.images[name]
        return True

    def save(self, plain: Entries | None, indexed: Sequence[Entries], keys: Sequence[Key], claimed: set[int]) -> None:
        """Queues a slab as the head left it, with `keys`, and the index in the slabs made from it."""
        slabs = [(entries, True) for entries in indexed] + ([] if plain is None else [(plain, False)])
        slabs = slabs if self.writer.is_storing else []
        jobs = [self._encoder(entries, keys if is_index else None) for entries, is_index in slabs]
        claims = [self._claimed.pop(sample, "") for sample in claimed]
        places = {
            self.key(sample, is_index): (int(is_index), sample)
            for entries, is_index in slabs
            for sample in entries.slabs[0].samples.tolist()
        }
        # Nothing here may hold on to the tier, or a dropped dataset would live on in the queue.
        stored = partial(_note_stored, places, self.sizes, self._distrusted)
        self.writer.submit(lambda: [job() for row in jobs for job in row], claims, stored)

    def _encoder(self, entries: Entries, indexed_from: Sequence[Key] | None) -> list[Callable[[], tuple[str, Any]]]:
        """Packs the images and copies them to the host now; the rest is left to the writer's thread."""
        is_index, all_keys = indexed_from is not None, entries.structures[0].keys
        entries = entries.only([key for key in all_keys if isinstance(key, Hidden) == is_index])
        entries = pack_slab(entries, self._setting.device)
        structure, slab, jobs = entries.structures[0], entries.slabs[0], []
        memory = slab.memory.cpu().numpy()
        for row, sample in enumerate(slab.samples.tolist()):
            if not self.key.is_unchanged(sample):
                continue
            identity, values, images = self.identity(sample), dict[Key, Any](), []
            for column, (key, traits) in enumerate(zip(structure.keys, structure.traits, strict=True)):
                name = (self._recipe.index_positions.index(key.position), key.name) if isinstance(key, Hidden) else key
                values[name] = value = (
                    PASSED if key in identity.passed and traits is None else entries.values[row, column]
                )
                if traits is not None:
                    cell, meta = entries.cells[row, column].tolist(), as_meta(value)
                    meta = meta._replace(source="") if meta.source == f"sample {sample}" else meta
                    if traits.deliver == str(place := self._setting.device.place) and place.type == "cuda":
                        traits = traits._replace(deliver=_OWN_GPU)
                    values[name] = Picture(
                        traits, DTYPES[cell[FORMAT]], tuple(cell[EXTENT]), meta, cell[PACKED_BYTES], cell[PALETTE]
                    )
                    start = cell[ADDRESS] - slab.memory.data_ptr()
                    images.append(memory[start : start + cell[PACKED_BYTES]])
            if indexed_from is not None:
                values["consumed"] = [key for key in indexed_from if key not in all_keys]
            about = {
                "recipe": self._recipe.digest,
                "steps": self._recipe.names,
                "files": identity.files,
                "hash": self.key.source_hash(identity),
                "paths": identity.path_texts(),
                "time": time.time(),
                "is_index": is_index,
            }
            form = self._form_name(structure.form, sample)
            jobs.append(partial(_encode, self.key(sample, is_index), about, form, values, images))
        return jobs  # type: ignore[return-value]

    def _form_name(self, form: type | None, sample: int) -> str | type | None:
        names = {kind: name for name, kind in _FORMS.items()}
        return names[form] if form in names else "own" if form is type(self._data[sample]) else form


def _encode(key: str, about: dict[str, Any], form: Any, values: dict[Key, Any], images: list[Array]) -> tuple[str, Any]:
    if isinstance(form, type):
        raise Unstorable(f"a {form.__name__}")
    return key, blob.write(key, about, form, values, images)


def _note_stored(places: dict[str, tuple[int, int]], sizes: Array, distrusted: set[str], entries: Encoded) -> None:
    for key, pieces in entries:
        sizes[places[key]] = sum(map(len, pieces))
        distrusted.discard(key)
