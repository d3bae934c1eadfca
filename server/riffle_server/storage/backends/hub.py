"""Files in a repository of the Hugging Face hub.

A listing pins the commit that its branch is at, and reads name that commit. So a later push changes no running stream.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from riffle import RecipeError
from riffle_server.storage.backends.filesystem import Filesystem, T
from riffle_server.storage.backends.retry import Fault, Kind, answered, only_range
from riffle_server.storage.files import File, FileInfo, RemoteFile

try:
    from huggingface_hub import HfApi, HfFileSystem, get_session, hf_hub_url
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined, unused-ignore]
except ImportError:
    raise RecipeError("hf:// paths need huggingface_hub. Install it: pip install huggingface_hub") from None

_TIMEOUT_SECONDS = 15
_GATED = (
    "Ask for access on the repository's page, and set HF_TOKEN to a token of that account where the files are read."
)


class Hub(Filesystem):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._fs = HfFileSystem(**{**options, "skip_instance_cache": True})  # it never forgets what it has listed
        self._api = HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
        self._commits: dict[tuple[str, str, str], str] = {}  # by the repository's type and name, and the revision

    def walk(self, folder: str, depth: int | None, skip: Callable[[str], bool]) -> Iterator[FileInfo]:
        def entries() -> dict[str, Any]:
            root = self._pinned(folder) + "/"
            found = self._fs.find(root, maxdepth=depth, detail=True)
            return {name.removeprefix(root): entry for name, entry in found.items() if name.startswith(root)}

        if self.is_folder(folder):
            for name, entry in (self._call(entries, "list", folder, listing=True) or {}).items():
                if not any(map(skip, name.split("/"))):
                    yield self._describe(f"{folder.rstrip('/')}/{name}", entry)

    def file(self, info: FileInfo) -> File:
        return RemoteFile(info, self._read)  # a commit never changes

    def _read(self, file: File, start: int, stop: int) -> bytes | None:
        # HfFileSystem's own reads fetch ahead, and have retries of their own.
        def attempt() -> bytes | None:
            wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            headers = build_hf_headers(token=self._api.token) | wanted
            answer = get_session().get(file.info.pinned_url, headers=headers, timeout=_TIMEOUT_SECONDS)
            hf_raise_for_status(answer)
            return only_range(answer.content, file.size, start, stop)

        return self._call(attempt, "read", file.path, counted=True)

    def _entry(self, path: str) -> Any:
        return self._fs.info(self._pinned(path))

    def _pinned(self, path: str) -> str:
        """The path as HfFileSystem spells it, with a commit in place of its revision."""
        found: Any = self._fs.resolve_path(path)
        key = found.repo_type, found.repo_id, found.revision
        if key not in self._commits:
            facts = self._api.repo_info(
                found.repo_id, repo_type=found.repo_type, revision=found.revision, timeout=_TIMEOUT_SECONDS
            )
            self._commits[key] = str(facts.sha)
        kind = "" if found.repo_type == "model" else f"{found.repo_type}s/"
        return f"{kind}{found.repo_id}@{self._commits[key]}/{found.path_in_repo}".rstrip("/")

    def _describe(self, path: str, entry: Mapping[str, Any]) -> FileInfo:
        at: Any = self._fs.resolve_path(entry["name"])
        endpoint = self._api.endpoint
        url = hf_hub_url(at.repo_id, at.path_in_repo, repo_type=at.repo_type, revision=at.revision, endpoint=endpoint)
        return replace(super()._describe(path, entry), pinned_url=url)

    def _call(self, action: Callable[[], T], verb: str, path: str, **how: bool) -> T | None:
        def attempt() -> T:
            try:
                return action()
            except (GatedRepoError, FileNotFoundError) as raised:
                error = raised.__cause__ if isinstance(raised, FileNotFoundError) else raised
                if not isinstance(error, GatedRepoError):
                    raise
                cause = answered("the hub", error.response.status_code, error.server_message)
                raise Fault(Kind.REFUSED, f"{cause} {_GATED}") from None

        return super()._call(attempt, verb, path, **how)
