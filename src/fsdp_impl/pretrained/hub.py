"""Fetching one commit of a model on the Hugging Face Hub, for all ranks."""

import socket
from pathlib import Path

from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError
from fsdp_impl.pretrained.tensor_files import INDEX, SINGLE, listed_files
from fsdp_impl.state.huggingface import CONFIG, GENERATION_CONFIG


def download(team: Team, task: str, name: str, revision: str | None) -> Path:
    """The model's weights file or index, in this rank's cache with all that it needs.

    The first rank settles the commit, one rank on each host downloads, and the rest find the files
    in the cache.
    """
    with team.together(task):
        found = _resolve(name, revision) if team.leads else None
    commit, files = team.broadcast(found)

    def fetch_all() -> Path:
        entry, *_ = [_fetch(name, file, commit) for file in files]
        return entry

    hosts = team.exchange(host := socket.gethostname()) or {team.ranks[0]: host}
    first_here = min(rank for rank in hosts if hosts[rank] == host)
    with team.together(task):
        if team.rank == first_here:
            fetch_all()
    with team.together(task):
        return fetch_all()


class _Absent(FSDPError):
    """The Hub has said that a commit has no such file."""


def _resolve(name: str, revision: str | None) -> tuple[str, list[str]]:
    """The commit that `revision` stands for now, and its files, the weights file or index first."""
    entry = _entry(name, revision)
    commit, files = entry.parent.name, [entry.name]  # the cache has a folder for each commit
    if entry.name == INDEX:
        files += sorted(set(listed_files(entry).values()))
    return commit, files + [f for f in (CONFIG, GENERATION_CONFIG) if _has(name, f, commit)]


def _entry(name: str, revision: str | None) -> Path:
    failures = []
    for file in (SINGLE, INDEX):  # with the Hub down, the cache may still have the second
        try:
            return _fetch(name, file, revision)
        except _Absent:
            pass
        except FSDPError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    raise FSDPError(f"it is no folder, and no {SINGLE} or {INDEX} is in that model on the Hub")


def _has(name: str, file: str, commit: str) -> bool:
    from huggingface_hub import constants, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file, revision=commit)  # None if the cache cannot say
    if cached is not None or constants.HF_HUB_OFFLINE:
        return isinstance(cached, str)
    try:
        _fetch(name, file, commit)
    except _Absent:
        return False
    return True


def _fetch(name: str, file: str, revision: str | None) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise FSDPError(
            f"{name} does not exist; for a name on the Hub install fsdp-impl[hf]"
        ) from error
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        raise FSDPError(
            f"{file} is not in the cache, and the Hub is down, out of reach or limiting requests. "
            "Try again later, or set HF_HUB_OFFLINE=1 to do with what the cache has. "
            f"The cause: {error.__cause__ or error}"
        ) from error
    except errors.EntryNotFoundError as error:
        raise _Absent(f"{file} is missing from that model on the Hub") from error
    except Exception as error:
        raise FSDPError(f"{name} is no folder, and the Hub did not serve it: {error}") from error
