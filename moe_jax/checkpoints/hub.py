"""One commit of a hub repository, in the cache that transformers also uses.

huggingface_hub is imported late, because that is slow and most users of the package never need it.
"""

import contextlib
import glob
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

_CONFIG = "config.json"


class Snapshot:
    """The commit that a revision names now or, if the hub cannot say, the one in the cache.

    Files are asked for by commit. Asking by branch could mix two commits, and would point the
    cached branch at a folder that has no weights yet.

    Attributes:
        folder: holds config.json, and whatever else has been fetched.
    """

    def __init__(self, repository: str, revision: str | None):
        import huggingface_hub
        from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT
        from huggingface_hub.errors import HFValidationError, RevisionNotFoundError

        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision must be a branch, a tag or a commit, got {revision!r}")
        self._repository, self._revision = repository, revision or "main"
        self._commit: str | None = None  # None when offline.
        unknown = f"{repository!r} is not a folder, a shipped config or"
        try:
            self._commit = (
                huggingface_hub.HfApi()
                .model_info(repository, revision=self._revision, timeout=HF_HUB_ETAG_TIMEOUT)
                .sha
            )
        except HFValidationError:
            raise ValueError(f"{unknown} a hub id (owner/name)") from None
        except RevisionNotFoundError:
            raise ValueError(f"{repository} has no revision {self._revision!r}") from None
        except Exception as error:  # The hub's HTTP client has exceptions of its own.
            cached = huggingface_hub.try_to_load_from_cache(repository, _CONFIG, revision=revision)
            if not isinstance(cached, str):
                raise ValueError(
                    f"{unknown} a repository that is cached at revision {self._revision!r} or "
                    f"could be downloaded: {error}"
                ) from error
            self.folder = Path(cached).parent
            # Another program moves the cached revision when it fetches only a newer config.
            if not any(self.folder.glob("*.safetensors")):
                own = self._named_by(self._refs()[1])
                self.folder = own if own and (own / _CONFIG).is_file() else self.folder
        else:
            self.folder = self._download([], progress=False)

    def fetch(self, patterns: Iterable[str], *, progress: bool = False) -> None:
        """Downloads those of these files that the commit has. Offline, the cache must do."""
        if self._commit:
            self._download(patterns, progress=progress)

    def fetch_weights(self, names: Iterable[str], *, progress: bool) -> None:
        absent = [name for name in names if not (self.folder / name).is_file()]
        if absent:
            self.fetch(map(glob.escape, absent), progress=progress)

    def keep_for_offline(self, *, is_whole: bool) -> None:
        """Points the cached revision at this commit. A part of a model never displaces more."""
        if self._commit in (None, self._revision):
            return
        for ref in self._refs():
            kept = self._named_by(ref)
            if kept == self.folder or (
                kept and not is_whole and _bytes(kept) > _bytes(self.folder)
            ):
                continue
            with contextlib.suppress(OSError):  # The cache may be read-only.
                ref.parent.mkdir(parents=True, exist_ok=True)
                draft = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}")
                draft.write_text(self.folder.name)
                draft.replace(ref)

    def _refs(self) -> tuple[Path, Path]:
        """The files that name the revision's commit: the cache's, and one that only we write."""
        refs = self.folder.parents[1] / "refs"
        return refs / self._revision, refs / "moe-jax" / self._revision

    def _named_by(self, ref: Path) -> Path | None:
        return self.folder.with_name(ref.read_text().strip() or "none") if ref.is_file() else None

    def _download(self, patterns: Iterable[str], *, progress: bool) -> Path:
        import huggingface_hub

        try:
            folder = huggingface_hub.snapshot_download(
                self._repository,
                revision=self._commit,
                allow_patterns=[_CONFIG, *patterns],
                tqdm_class=None if progress else _HiddenBar,
            )
        except Exception as error:
            raise ValueError(f"{self._repository} could not be downloaded: {error}") from error
        return Path(folder)


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options | {"disable": True})


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*") if path.is_file())
