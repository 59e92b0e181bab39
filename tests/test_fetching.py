"""Downloads that stall, fail or are too many, against stand-ins on loopback."""

import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import datasets
import huggingface_hub.file_download
import pytest
import torch
from torch_fidelity import feature_extractor_inceptionv3

from gan_common import UserError
from gan_common.evaluation import extractors
from test_data_folders import read
from test_data_tables import dataset

CPU = torch.device("cpu")


@pytest.fixture
def torch_cache(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")


def test_a_server_that_says_nothing_is_given_up_on(monkeypatch, torch_cache):
    monkeypatch.setattr(extractors, "_SECONDS_OF_SILENCE", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}/silent.pth"
        monkeypatch.setattr(feature_extractor_inceptionv3, "URL_INCEPTION_V3", address)
        with pytest.raises(UserError, match="(?s)timed out.*--inception-weights FILE"):
            extractors.load_extractor("inception", None, CPU)
    assert socket.getdefaulttimeout() is None


def test_a_bad_download_does_not_stay_in_the_cache(monkeypatch, torch_cache):
    Path("page.pth").write_text("<html>Log in to the hotel's network</html>")
    monkeypatch.setattr(feature_extractor_inceptionv3, "URL_INCEPTION_V3", Path("page.pth").resolve().as_uri())
    with pytest.raises(UserError, match="It has been deleted"):
        extractors.load_extractor("inception", None, CPU)
    assert list(Path(torch.hub.get_dir()).rglob("page.pth")) == []


def test_a_process_that_is_not_its_machines_first_never_tries_after_that_one_has_failed(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(extractors, "from_all", lambda mine: ["No network.", mine])
    with pytest.raises(UserError, match="No network"):
        extractors.fetch_extractor("inception", "a missing file, which trying would name", CPU)


def test_a_damaged_file_that_we_did_not_download_is_named_and_kept(torch_cache):
    file = Path(torch.hub.get_dir(), "checkpoints", feature_extractor_inceptionv3.URL_INCEPTION_V3.rpartition("/")[2])
    file.parent.mkdir(parents=True)
    file.write_bytes(b"half of a copy")
    with pytest.raises(UserError, match=file.name):
        extractors.load_extractor("inception", None, CPU)
    assert file.read_bytes() == b"half of a copy"


def test_no_other_test_can_ask_for_inceptions_weights(monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *args, **kwargs: pytest.fail("It asked."))
    with pytest.raises(UserError, match="--inception-weights FILE"):
        extractors.load_extractor("inception", None, CPU)


@contextmanager
def hub(monkeypatch):
    """It serves owner/set, and refuses owner/locked and owner/missing as the Hub does. Gives the files downloaded."""
    files, downloaded, commit = {"README.md": b"# A set"}, [], "c" * 40
    for split, grey in [("train", 1), ("test", 2)]:
        dataset(grey).to_parquet("split.parquet")
        files[f"{split}.parquet"] = Path("split.parquet").read_bytes()
    tree = [{"type": "file", "path": name, "size": len(each), "oid": commit} for name, each in files.items()]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            name = path.rpartition("/")[2]
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            if "owner/set" not in path:
                self.answer(401, b"", "GatedRepo" if "locked" in path else "RepoNotFound")
            elif "/resolve/" in path and name in files:
                downloaded.extend([name] * (self.command == "GET"))
                self.answer(200, files[name])
            elif "/resolve/" in path or ("/tree/" in path and name != commit):
                self.answer(404, b"", "EntryNotFound")
            else:
                is_listing = "/tree/" in path or "/paths-info/" in path
                self.answer(200, json.dumps(tree if is_listing else {"id": "owner/set", "sha": commit}).encode())

        do_HEAD = do_POST = do_GET

        def answer(self, status, content, error=""):
            self.send_response(status)
            headers = {"X-Repo-Commit": commit, "X-Error-Code": error, "ETag": hashlib.sha1(content).hexdigest()}
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        look_up = socket.getaddrinfo

        def only_this_server(host, port, *args, **kwargs):
            if (host, int(port)) != server.server_address:
                pytest.fail(f"A request went round the stand-in, to {host}.")
            return look_up(host, port, *args, **kwargs)

        monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (huggingface_hub.constants, huggingface_hub.file_download):  # old releases keep a copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
        changes = {"HF_ENDPOINT": address, "HF_DATASETS_CACHE": Path("datasets").resolve(), "USE_PARQUET_EXPORT": False}
        for name, value in changes.items():  # the last keeps it from asking a second host
            monkeypatch.setattr(datasets.config, name, value)
        yield downloaded
        server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def test_only_the_split_that_is_read_is_downloaded_and_it_then_serves_offline(monkeypatch, capsys):
    with hub(monkeypatch) as downloaded:
        assert read("owner/set") == [(1, "ant")] and "using the split train, not test" in capsys.readouterr().out
        assert downloaded == ["README.md", "train.parquet"]
        assert read("owner/set", split="test") == [(2, "zebra")]
        with pytest.raises(UserError, match="no split called 'val'.*test, train"):
            read("owner/set", split="val")
        assert set(datasets.load_dataset("owner/set")) == {"train", "test"}  # other programs still get all of it
    go_offline(monkeypatch)
    assert (read("owner/set"), read("owner/set", split="test")) == ([(1, "ant")], [(2, "zebra")])
    Path("datasets/gan_common").rename("forgotten")
    assert read("owner/set") == [(1, "ant")]  # from what the other program downloaded


def test_a_hub_error_begins_with_its_cause(monkeypatch):
    with hub(monkeypatch):
        with pytest.raises(UserError, match="^owner/locked is a gated dataset. Accept its terms"):
            read("owner/locked")
        with pytest.raises(UserError, match="^There is no file or folder 'owner/missing'.\nIf you meant a Hub"):
            read("owner/missing")
