import hashlib
import os
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lightning_utils import MNISTDataModule
from lightning_utils.data.sources import download
from tests.data import formats

pytestmark = pytest.mark.filterwarnings("ignore:.*not the official")
FILES = formats.mnist()


@pytest.fixture
def mirrored(monkeypatch):
    """Make an MNIST whose mirrors are a loopback server's moods."""
    requests, finished = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, mood, name = self.path.split("/")
            requests.append(self.path)
            data = b"<html>" if mood == "wrong" else FILES[name]
            self.send_response({"busy": 503, "moved": 302}.get(mood, 200))
            self.send_header("Location", f"/good/{name}")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[:9] if mood in ("short", "stall") else data)
            if mood == "stall":
                finished.wait()

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def make(*moods):
        monkeypatch.setattr(download, "TIMEOUT", 0.5 if "stall" in moods else 240)
        mirrors = tuple(f"http://127.0.0.1:{server.server_port}/{mood}/" for mood in moods)
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in FILES.items()}
        monkeypatch.setattr(
            MNISTDataModule, "facts", replace(MNISTDataModule.facts, mirrors=mirrors, checksums=checksums)
        )
        return MNISTDataModule("d"), requests

    yield make
    finished.set()
    server.shutdown()
    server.server_close()


def test_the_next_mirror_is_tried(mirrored):
    data, requests = mirrored("busy", "short", "wrong", "moved")
    assert (repr(data), data.num_classes, requests) == ("MNISTDataModule(not downloaded)", 10, [])
    assert data.num_samples == 180
    assert {name: Path("d", name).read_bytes() for name in FILES} == FILES


@pytest.mark.parametrize("mood", ["busy", "short", "wrong", "stall"])
def test_a_failure_says_what_to_do_and_leaves_nothing(mirrored, mood):
    data, requests = mirrored(mood)
    with pytest.raises(ConnectionError) as caught:
        data.prepare_data()
    name = requests[0].rpartition("/")[2]
    for needed in (requests[0], hashlib.sha256(FILES[name]).hexdigest(), str(Path("d", name).resolve())):
        assert needed in str(caught.value)
    assert [path.name for path in Path("d").iterdir()] == []


def test_only_what_is_missing_is_fetched(mirrored):
    mine = formats.mnist(zipped=False)
    del mine["t10k-labels-idx1-ubyte"]
    formats.write("d/MNIST/raw", mine)
    data, requests = mirrored("good")
    assert data.num_samples == 180
    assert requests == ["/good/t10k-labels-idx1-ubyte.gz"]


def test_a_read_only_folder_downloads_to_the_users_cache(mirrored):
    Path("d").mkdir(0o555)
    for _ in range(2):
        data, requests = mirrored("good")
        assert data.num_samples == 180
    assert (len(requests), list(Path("d").iterdir())) == (4, [])


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_what_is_written_follows_the_umask(mirrored, user_cache, umask):
    before = os.umask(umask)
    try:
        (data := mirrored("good")[0]).setup()
    finally:
        os.umask(before)
    files = [*Path("d").iterdir(), *user_cache.iterdir()]
    assert {".gz", ".npy", ".json", ".user"} <= {path.suffix for path in files}
    assert ({path.stat().st_mode & 0o777 for path in files}, data.num_samples) == ({0o666 & ~umask}, 180)
