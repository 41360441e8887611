"""`weights=` with a name, through the real client and a Hub that each rank serves on loopback."""

import hashlib
import os
import socket
import sys
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch.distributed as dist
from huggingface_hub import constants
from huggingface_hub.utils import _http

from fsdp_impl import auto_shard, export_safetensors, full_state_dict
from support.state import assert_same, refusal
from support.state_models import build, on_meta

pytestmark = pytest.mark.cpu_only

NAME, COMMITS = "someone/model", {"1" * 40: 1, "2" * 40: 2}
FIRST, SECOND = COMMITS


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    for commit, seed in COMMITS.items():
        model = build("llama", seed)
        model.generation_config.max_new_tokens = seed
        export_safetensors(model, root / commit, max_file_size=3000)
    return root


class Hub(ThreadingHTTPServer):
    """The only host that this rank's client may reach from now on."""

    def __init__(self, commits, cache):
        super().__init__(("127.0.0.1", 0), Request)
        self.commits, self.branches, self.requests = commits, {"main": FIRST, "next": SECOND}, []
        self.before = lambda method, file: None  # may return a status to answer with
        threading.Thread(target=self.serve_forever, daemon=True).start()
        sys.addaudithook(self.refuse_other_hosts)
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"
        constants.ENDPOINT = f"http://127.0.0.1:{self.server_port}"
        template = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        constants.HUGGINGFACE_CO_URL_TEMPLATE = template
        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), False
        constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
        huggingface_hub.utils.disable_progress_bars()
        _http.time = SimpleNamespace(**{**vars(time), "sleep": lambda _: None})  # between retries

    def refuse_other_hosts(self, event, args):
        if event == "socket.connect" and args[0].family != socket.AF_UNIX:  # as between ranks
            assert args[1] == self.server_address
        assert event != "socket.getaddrinfo" or args[0] == "127.0.0.1"

    def answer(self, method, url):
        if "/resolve/" not in url:
            return 404, {}, b""
        revision, file = url.partition("/resolve/")[2].split("/")
        self.requests.append((method, file))
        if status := self.before(method, file):
            return status, {}, b""
        if (commit := self.branches.get(revision, revision)) not in COMMITS:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if not (path := self.commits / commit / file).exists():
            return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
        data = path.read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, data = self.server.answer(self.command, self.path)
        self.send_response_only(status)
        for header in {**headers, "Content-Length": len(data)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET


def loaded(**options):
    """The seed of the commit that all of the model comes from."""
    model = auto_shard(on_meta("llama"), weights=NAME, **options)
    seed = model.generation_config.max_new_tokens
    assert_same(full_state_dict(model), build("llama", seed).state_dict())
    return seed


def test_all_hosts_get_one_commit_while_the_branch_moves(ranks, commits, tmp_path):
    def run():
        host = dist.get_rank() // 2
        socket.gethostname = lambda: f"host {host}"
        hub = Hub(commits, tmp_path / str(host))

        def move(method, file):
            if host or file.startswith("model-00002"):
                hub.branches["main"] = SECOND

        hub.before = move
        return loaded(), bool(hub.requests)

    assert ranks(3, run) == [(1, True), (1, False), (1, True)]


def test_a_revision_is_a_branch_or_a_commit(ranks, commits, tmp_path):
    def run():
        Hub(commits, tmp_path)
        assert [loaded(revision="next"), loaded(revision=FIRST)] == [2, 1]
        assert "Revision Not Found" in refusal(loaded, revision="never")
        own = ("main", "next")[dist.get_rank()]
        assert "where the weights come from" in refusal(loaded, revision=own)
        for weights in (None, commits / FIRST):
            message = refusal(auto_shard, on_meta("llama"), weights=weights, revision="main")
            assert "revision= is for a name on the Hub" in message

    ranks(2, run)


def test_a_hub_that_fails_is_not_taken_for_a_missing_file(ranks, commits, tmp_path):
    def run():
        hub = Hub(commits, tmp_path)
        for start, status in (("", 503), ("generation", 429), ("model-00002", 500)):
            hub.before = lambda _, file, start=start, code=status: file.startswith(start) and code
            message = refusal(loaded)
            assert "the Hub is down, out of reach or limiting" in message and str(status) in message
        hub.before = lambda *_: None
        assert loaded() == 1
        hub.before = lambda *_: 503
        assert loaded() == 1  # from the cache
        constants.HF_HUB_OFFLINE = True
        assert loaded() == 1

    ranks(2, run)


@pytest.mark.slow
def test_a_download_may_take_longer_than_the_groups_timeout(ranks, commits, tmp_path):
    def run():
        hub = Hub(commits, tmp_path / str(dist.get_rank()))
        assert loaded(revision="next") == 2  # a first use imports much

        def slowly(method, file):
            if dist.get_rank() == 1 and method == "GET" and file.startswith("model-00001"):
                time.sleep(2.5)

        hub.before = slowly
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        return loaded()

    assert ranks(2, run) == [1, 1]
