"""The form in which a training loop expects its items and batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuload.primitives.history import Provenance
from gpuload.primitives.items import Key, Known, Sample, unpacked
from gpuload.primitives.output import Output, Written
from gpuload.primitives.tags import tag, tagged

# Takes a collated batch and its number in an output, and gives what the loop gets.
Finish = Callable[[Any, int], Any]


class KnownRows(Sequence[Known]):
    """What is known of the rows of one image in a batch. A row costs nothing until it is asked for."""

    def __init__(self, image: Written, rows: range) -> None:
        self._history, self._traits, self._rows = image.history, image.traits, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return Known(Provenance(self._history, self._rows[index]), self._traits)


class BatchForm:
    """This base class gives plain tensors that carry their affines and sources, for `meta=True`."""

    # The library's function that collates these items. Without kernels to stand in for it, it is called.
    collate_fn: Callable[[Any], Any] | None = None
    # Collates the values of a key that is no image, where the library does that otherwise than torch.
    collate_values: Callable[[list[Any]], Any] | None = None

    def stands_in_for(self, collate_fn: Any) -> bool:
        """Whether `batch` gives what a loader's `collate_fn` would make of the items."""
        return collate_fn is self.collate_fn

    def item(self, sample: Sample, crop: int = 0) -> Any:
        """Returns one finished sample. `crop` counts the crops of that sample."""
        return tagged(sample)

    def batch(self, batch: Any, known: Mapping[Key, Sequence[Known]]) -> Any:
        """Returns a batch of collated tensors, given what is `known` of each row of its images."""
        form, values = unpacked(batch)
        for key, rows in known.items():
            if not rows[0].traits.tracked:
                continue
            tag(values[key], rows)
            if form is dict:
                origins = [row.meta.origin for row in rows]
                meta = batch.setdefault(f"{key}_meta_dict", {})
                meta["affine"], meta["filename_or_obj"] = values[key].affine, [origin.source for origin in origins]
        return batch

    def for_output(self, output: Output) -> Finish:
        """Returns `batch` for the batches of an output. A subclass may prepare all of them at once."""
        images, starts = output.images, output.starts

        def finish(batch: Any, number: int) -> Any:
            rows, values = range(*starts[number : number + 2]), unpacked(batch)[1]
            known = {key: KnownRows(image, rows) for key, image in images.items()}
            return self.batch(batch, still_images(known, values))

        return finish


def still_images(known: Mapping[Key, Sequence[Known]], values: Mapping[Key, Any]) -> dict[Key, Sequence[Known]]:
    """Leaves out the keys that a step on the whole batch has removed, or has made something else."""
    return {key: rows for key, rows in known.items() if hasattr(values.get(key), "is_cuda")}
