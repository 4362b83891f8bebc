import numpy as np

import gpuload
from gpuload import transforms as T


def test_a_file_that_a_function_names_is_never_served_stale(tmp_path):
    folder = str(tmp_path)
    steps = [lambda item: {"image": folder + "/" + item["id"] + ".npy"}, T.LoadImaged("image")]
    for value in 1, 2:
        np.save(tmp_path / "a.npy", np.full((1, 4, 4), value, np.float32))
        dataset = gpuload.PersistentDataset([{"id": "a"}], steps, tmp_path / "cache", device="cpu")
        assert (dataset[0]["image"] == value).all()
        dataset.cache.clear()
