import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuload.core.errors import DataError
from gpuload.io.download import download, download_and_unpack
from tests.io.loopback import serving, tar_of

CONTENT = random.Random(0).randbytes(500_000)
FILES = {"dataset.json": b'{"name": "set"}', "images/a.nii": CONTENT, "images/b.nii": CONTENT[::-1], "empty": b""}
MEMBERS = {f"Set/{name}": content for name, content in FILES.items()}


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".gpuload-unpacked"
    }


def fetch_set(server, root, archive=None):
    url, md5 = server.publish("Set.tar", tar_of(MEMBERS) if archive is None else archive)
    download_and_unpack(url, root / "Set.tar", md5, root / "Set", progress=False)
    return root / "Set"


def test_a_file_is_downloaded_once_with_a_progress_bar(server, tmp_path, capsys):
    url, md5 = server.publish("file", CONTENT)
    target = tmp_path / "new folder" / "file"
    download(url, target, md5)
    assert target.read_bytes() == CONTENT
    assert "500k/500k" in capsys.readouterr().err
    download(url, target, md5)
    assert server.starts == [0]


def test_dropped_connections_are_resumed_while_they_bring_bytes(server, tmp_path, capsys):
    url, md5 = server.publish("file", CONTENT)
    server.cuts = [70_000] * 5
    download(url, tmp_path / "file", md5, progress=False)
    assert (tmp_path / "file").read_bytes() == CONTENT
    assert len(set(server.starts)) == 6 and server.starts == sorted(server.starts)
    assert capsys.readouterr().err == ""


def test_a_download_that_stalls_is_an_error_and_the_next_try_resumes(server, tmp_path):
    url, md5 = server.publish("file", CONTENT)
    server.cuts = [200_000, 0, 0, 0]
    with pytest.raises(DataError, match="a new try resumes") as raised:
        download(url, tmp_path / "file", md5, progress=False)
    assert raised.value.source == url
    assert not (tmp_path / "file").exists()
    server.starts.clear()
    download(url, tmp_path / "file", md5, progress=False)
    assert (tmp_path / "file").read_bytes() == CONTENT
    assert len(server.starts) == 1 and server.starts[0] > 100_000


@pytest.mark.parametrize(
    ("left", "honours_ranges", "starts"),
    [
        pytest.param(CONTENT[:1234], True, [1234], id="cut off"),
        pytest.param(CONTENT[:1234], False, [1234], id="server ignores ranges"),
        pytest.param(bytes(1234), True, [1234, 0], id="wrong start"),
        pytest.param(CONTENT + b"x", True, [500_001, 0], id="too long"),
    ],
)
def test_a_bad_file_under_the_final_name_is_finished(server, tmp_path, left, honours_ranges, starts):
    url, md5 = server.publish("file", CONTENT)
    server.honours_ranges = honours_ranges
    (tmp_path / "file").write_bytes(left)
    download(url, tmp_path / "file", md5, progress=False)
    assert (tmp_path / "file").read_bytes() == CONTENT
    assert server.starts == starts


def test_a_wrong_md5_leaves_nothing(server, tmp_path):
    url, md5 = server.publish("file", CONTENT)
    with pytest.raises(DataError, match=f"MD5 {md5}, not 0000"):
        download(url, tmp_path / "file", "0" * 32, progress=False)
    assert not any(files_in(tmp_path).values())


def test_a_refusal_is_not_retried(server, tmp_path):
    with pytest.raises(DataError, match="404"):
        download(f"{server.url}/absent", tmp_path / "file", "0" * 32, progress=False)
    assert server.starts == [0]


def test_a_place_that_cannot_be_written_is_named(server, tmp_path):
    url, md5 = server.publish("file", CONTENT)
    (tmp_path / "not a folder").touch()
    with pytest.raises(DataError, match=r"not a folder.*cannot be written"):
        download(url, tmp_path / "not a folder" / "file", md5, progress=False)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_an_archive_is_unpacked_without_its_hidden_files(server, tmp_path, mode):
    hidden = {"._Set": b"x", "Set/images/._a.nii": b"x", "Set/.DS_Store": b"x"}
    assert files_in(fetch_set(server, tmp_path, tar_of(hidden | MEMBERS, mode))) == FILES


def test_an_unpacked_set_is_left_alone(server, tmp_path):
    folder = fetch_set(server, tmp_path)
    (folder / "images/a.nii").unlink()
    fetch_set(server, tmp_path)
    assert not (folder / "images/a.nii").exists()
    assert server.starts == [0]


def test_a_folder_copied_in_without_its_archive_is_used(server, tmp_path):
    (tmp_path / "Set").mkdir()
    fetch_set(server, tmp_path)
    assert server.starts == []


def test_another_tools_cut_off_unpack_is_finished_and_edits_are_kept(server, tmp_path):
    (tmp_path / "Set.tar").write_bytes(tar_of(MEMBERS))
    (tmp_path / "Set/images").mkdir(parents=True)
    (tmp_path / "Set/images/a.nii").write_bytes(CONTENT[:999])
    (tmp_path / "Set/dataset.json").write_bytes(b"{}")
    assert files_in(fetch_set(server, tmp_path)) == FILES | {"dataset.json": b"{}"}
    assert server.starts == []


def test_a_killed_unpack_leaves_no_dataset_and_the_next_run_finishes(server, tmp_path):
    url, md5 = server.publish("Set.tar", tar_of(MEMBERS))
    killed_at_the_third_file = f"""
import os, sys
from pathlib import Path
from gpuload.io.download import download_and_unpack
sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith("b.nii") and os.kill(os.getpid(), 9))
download_and_unpack({url!r}, Path("Set.tar"), {md5!r}, Path("Set"), progress=False)
"""
    assert subprocess.run([sys.executable, "-c", killed_at_the_third_file], cwd=tmp_path).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("a.nii")) and not (tmp_path / "Set").exists()
    assert files_in(fetch_set(server, tmp_path)) == FILES
    assert len(list(tmp_path.rglob("a.nii"))) == 1


def test_callers_that_start_together_share_one_download(server, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: files_in(fetch_set(server, tmp_path)), range(4))) == [FILES] * 4
    assert server.starts == [0]


@pytest.mark.parametrize("way", ["parent", "absolute", "backslash", "link"])
def test_no_member_lands_outside_the_folder(server, tmp_path, way):
    members = {
        "parent": {"Set/../../outside": b"x"},
        "absolute": {str(tmp_path / "outside"): b"x"},
        "backslash": {"Set/..\\..\\outside": b"x"},
        "link": {"Set/link": str(tmp_path), "Set/link/outside": b"x"},
    }[way]
    with pytest.raises(DataError, match=r"Set\.tar: the member"):
        fetch_set(server, tmp_path / "root", tar_of(MEMBERS | members))
    assert os.listdir(tmp_path) == ["root"]
    assert not any(path.is_dir() for path in (tmp_path / "root").iterdir())


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        pytest.param(tar_of(MEMBERS)[:700_000], "not a whole tar", id="cut"),
        pytest.param(tar_of(MEMBERS, "w:gz")[:700_000], "not a whole tar", id="cut gzip"),
        pytest.param(b"<html>Sign in</html>", "not a whole tar", id="web page"),
        pytest.param(tar_of({"Other/a": b"x"}), "no folder named 'Set'", id="other folder"),
    ],
)
def test_a_bad_archive_never_becomes_the_dataset(server, tmp_path, archive, cause):
    with pytest.raises(DataError, match=cause):
        fetch_set(server, tmp_path, archive)
    assert not (tmp_path / "Set").exists()


def test_a_busy_server_is_asked_again_after_a_pause(server, tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr("gpuload.io.download.time.sleep", pauses.append)
    url, md5 = server.publish("file", CONTENT)
    server.refusals = [(429, "7"), (503, None), (503, "Sat, 01 Jan 2000 00:00:00 GMT"), (429, "9999"), (503, "soon")]
    download(url, tmp_path / "file", md5, progress=False)
    assert (tmp_path / "file").read_bytes() == CONTENT
    assert pauses == [7, 4, 0, 300, 32]

    server.refusals = [(503, None)] * 7
    with pytest.raises(DataError, match="503"):
        download(url, tmp_path / "other", md5, progress=False)
    assert len(server.refusals) == 1
