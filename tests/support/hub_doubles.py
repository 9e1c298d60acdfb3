"""Test doubles of both hubs: one local server, and a `modelscope` package that is its client.

The client has the signatures of modelscope 1.37, which vllm-ascend's images hold, and its habits:
it prints, it knows no commit by its hash, and all revisions of a model share one folder.
"""

import contextlib
import hashlib
import json
import sys
import threading
import types
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote_plus, unquote, urlsplit

import pytest
import requests

NAME = "owner/model"
COMMIT = "c0ffee00" * 5
COOKIES = {"m_session_id": "a private model"}


def _files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == f"/api/v1/models/{NAME}/repo":
            self._as_modelscope({key: value for key, (value,) in parse_qs(url.query).items()})
        else:
            self._as_hugging_face(unquote(url.path), self.server.branches["master"])

    def do_HEAD(self):
        self.do_GET()

    def _as_modelscope(self, query):
        """It ignores a range, as ModelScope does for a file that it serves without a redirect."""
        path = self.server.branches[query["Revision"]] / query["FilePath"]
        if "m_session_id" not in self.headers.get("Cookie", ""):
            self._reply(401)
        elif path.is_file():
            self._reply(200, path.read_bytes())
        else:
            self._reply(404)

    def _as_hugging_face(self, path, folder):
        name = path.removeprefix(f"/{NAME}/resolve/").partition("/")[2]
        if path.startswith(f"/api/models/{NAME}/tree/"):
            sizes = {file: (folder / file).stat().st_size for file in _files(folder)}
            tree = [{"type": "file", "path": f, "size": n, "oid": COMMIT} for f, n in sizes.items()]
            self._reply(200, json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": file} for file in _files(folder)]
            self._reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif path.startswith(f"/{NAME}/resolve/") and (folder / name).is_file():
            body = (folder / name).read_bytes()
            tag, span = hashlib.sha256(body).hexdigest(), self.headers.get("Range")
            if span:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
            self._reply(206 if span else 200, body, ETag=tag)
        else:
            self._reply(404, **{"X-Error-Code": "EntryNotFound"})

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        headers |= {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # A reader of headers hangs up.
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub_server(branches):
    """Yield the address of a hub whose one model has these branches, each a folder."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.branches = branches
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def get_file_download_url(model_id, file_path, revision, endpoint):
    query = f"Revision={quote_plus(revision)}&FilePath={quote_plus(file_path)}"
    return f"{endpoint}/api/v1/models/{model_id}/repo?{query}"


class ModelScopeDouble:
    def __init__(self, address, branches, cache):
        self.address, self.branches, self.cache = address, branches, cache

    def get_endpoint_for_read(self, repo_id):
        return self.address

    def get_cookies(self):
        return COOKIES

    def get_valid_revision(self, model_id, revision=None, cookies=None, endpoint=None):
        if model_id != NAME or (revision or "master") not in self.branches:
            raise LookupError(f"The model: {model_id} has no revision: {revision} !")
        return revision or "master"

    def get_model_files(
        self,
        model_id,
        revision="master",
        root=None,
        recursive=False,
        use_cookies=False,
        endpoint=None,
    ):
        names = _files(self.branches[self.get_valid_revision(model_id, revision)])
        return [{"Path": name} for name in names if recursive or "/" not in name]

    def snapshot_download(
        self, model_id, revision=None, *, local_files_only, allow_patterns=(), ignore_patterns=()
    ):
        if local_files_only:
            if not self.cache.exists():
                raise ValueError("Cannot find the requested files in the cached path")
            return str(self.cache)
        print(f"Downloading Model from {self.address} to directory: {self.cache}")
        revision = self.get_valid_revision(model_id, revision)
        for name in _files(self.branches[revision]):
            allowed = any(fnmatch(name, pattern) for pattern in allow_patterns or "*")
            if allowed and not any(fnmatch(name, pattern) for pattern in ignore_patterns):
                url = get_file_download_url(model_id, name, revision, self.address)
                (self.cache / name).parent.mkdir(parents=True, exist_ok=True)
                (self.cache / name).write_bytes(requests.get(url, cookies=COOKIES).content)
        return str(self.cache)


@contextlib.contextmanager
def modelscope_installed(double):
    """Choose ModelScope, on a machine that cannot reach Hugging Face."""
    import huggingface_hub

    def unreachable():
        raise AssertionError("Hugging Face was asked")

    modules = {
        "api": {"HubApi": lambda: double},
        "file_download": {"get_file_download_url": get_file_download_url},
        "snapshot_download": {"snapshot_download": double.snapshot_download},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_USE_MODELSCOPE", "True")
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        patch.setattr(huggingface_hub.utils._http, "_GLOBAL_CLIENT", None)
        patch.setattr(huggingface_hub.utils._http, "_GLOBAL_CLIENT_FACTORY", unreachable)
        for name, members in modules.items():
            module = types.ModuleType(f"modelscope.hub.{name}")
            vars(module).update(members)
            patch.setitem(sys.modules, module.__name__, module)
        yield
