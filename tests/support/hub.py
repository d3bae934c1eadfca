"""A stand-in for the Hugging Face hub with one dataset, `hf://datasets/org/data`, for the real huggingface_hub to call.

with web_server(hub.answer) as endpoint:
    Storage({"endpoint": endpoint})  # or HF_ENDPOINT, in a new process
"""

import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

from tests.support.web import ranged

URL = "hf://datasets/org/data"


class StandInHub:
    def __init__(self, files):
        self.commits = {}
        self.token = None  # if set, the repository is gated and this opens it
        self.downloads = []  # the size of each answer to a request for a file
        self.push(files)

    def push(self, files):
        """Makes a commit that holds these files, by name."""
        self.head = f"{len(self.commits) + 1:040x}"
        self.commits[self.head] = files

    def answer(self, request):
        url = urlsplit(request.path)
        route = r"(?:/api)?/datasets/org/data(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, unquote(url.path))):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        action, revision, path = match.groups()
        commit = self.head if revision in (None, "main") else revision
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        if action == "resolve":
            return self._download(request, files.get(path))
        if action == "tree":
            entries = _tree(files, path, "recursive=true" in url.query.lower())
            return (200, {}, json.dumps(entries).encode()) if entries else _NO_ENTRY
        return 200, {}, json.dumps({"id": "org/data", "sha": commit}).encode()

    def _download(self, request, data):
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            self.downloads.append(0)
            return 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access to org/data is restricted."}, b""
        answer = _NO_ENTRY if data is None else ranged(request.headers["Range"], data)
        self.downloads.append(len(answer[2]))
        return answer


_NO_ENTRY = 404, {"X-Error-Code": "EntryNotFound"}, b""


def _tree(files, folder, recursive):
    prefix, entries = folder and f"{folder}/", {}
    for name, data in files.items():
        if name.startswith(prefix):
            for slash in re.finditer("/", name):
                if slash.start() > len(prefix):
                    entries[name[: slash.start()]] = {"type": "directory", "oid": "0" * 40, "size": 0}
            entries[name] = {"type": "file", "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
    return [{"path": name, **entry} for name, entry in entries.items() if recursive or "/" not in name[len(prefix) :]]
