"""What a save does to the folder, with a few bytes standing in for each file."""

import errno
import functools
import itertools
import json
import os
import shutil

import pytest

from moe_jax.checkpoints.opening import TOKENIZER_FILES
from moe_jax.checkpoints.saving.earlier import INDEX, SINGLE, earlier_files
from moe_jax.checkpoints.saving.folder import replacing_checkpoint

STEPS = ("replace", "symlink", "link", "unlink", "mkdir", "rmdir", "fsync")
DEFAULT, TOOL_USE = (f"additional_chat_templates/{n}.jinja" for n in ("default", "tool_use"))
USERS = {"README.md": b"mine", ".git/HEAD": b"ref", "adapters.safetensors": b"trained"}


def checkpoint(label, shards, **more):
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = dict.fromkeys([*names, "tokenizer.json"] if shards > 1 else [SINGLE, "tokenizer.json"])
    files = {name: f"{label} {name}" for name in files} | more
    files["config.json"] = json.dumps({"model_type": "deepseek_v3", "label": label})
    if shards > 1:
        files[INDEX] = json.dumps({"weight_map": {label + name: name for name in names}})
    return {name: text.encode() for name, text in files.items()}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def save(folder, files):
    companions = {name: files[name] for name in files if name in TOKENIZER_FILES}
    find_earlier = functools.partial(earlier_files, folder, None, {}, companions, overwrite=True)
    with replacing_checkpoint(folder, find_earlier) as new:
        put(new, files)


def visible(folder):
    paths = (p for p in folder.rglob("*") if p.is_file() and ".moe-jax-save" not in p.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def assert_only(folder, files):
    assert visible(folder) == files
    assert set(os.listdir(folder)) == {name.partition("/")[0] for name in files}
    assert not any(path.is_symlink() for path in folder.rglob("*"))


def save_until(step, interrupt, folder, files):
    """Calls `interrupt` before the save's `step`th change to the disk. False if there is none."""
    counter = itertools.count()

    def watched(name):
        function = getattr(os, name)

        def call(*args, **keywords):
            if next(counter) == step:
                interrupt()
            return None if name == "fsync" else function(*args, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in STEPS:
            patch.setattr(os, name, watched(name))
        save(folder, files)
    return next(counter) > step


@pytest.mark.parametrize(("before", "after"), [(2, 2), (1, 2), (3, 1), (0, 2)])
@pytest.mark.parametrize("failure", ["killed", KeyboardInterrupt])
@pytest.mark.slow
def test_an_interruption_at_any_step_leaves_one_whole_checkpoint(before, after, failure, tmp_path):
    old = checkpoint("old", before, **{"chat_template.jinja": "old"}) if before else {}
    new, last, outcomes = checkpoint("new", after), checkpoint("last", 1), []
    old |= {DEFAULT: b"old"} if before > 1 else {}
    new |= {TOOL_USE: b"new"} if after > 1 else {}
    for step in itertools.count():
        folder = put(tmp_path / str(step), old | USERS)
        left = tmp_path / f"{step} killed" if failure == "killed" else folder

        def interrupt(folder=folder, left=left):
            if failure != "killed":
                raise failure
            shutil.copytree(folder, left, symlinks=True)  # As a process that dies here leaves it.

        try:
            if not save_until(step, interrupt, folder, new):
                break
        except KeyboardInterrupt:
            pass
        found = visible(left)
        if before or failure != "killed" or "config.json" in found:
            assert found in (old | USERS, new | USERS)
        outcomes.append(found == new | USERS)
        if failure != "killed":
            assert_only(left, found)
        save_until(-1, None, left, last)
        assert_only(left, last | USERS)
    assert_only(folder, new | USERS)
    assert outcomes == sorted(outcomes) and not outcomes[0] and outcomes[-1]


def test_a_failed_first_save_leaves_no_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing_checkpoint(tmp_path / "a" / "b", set) as new:
        put(new, checkpoint("new", 1))
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": b'{"port": 80}'},
        {"tokenizer.json": b"mine"},
        {"chat_template.jinja": b"for another tokenizer"},
        {SINGLE: b"weights", "config.json/notes": b"mine"},
        {"config.json/notes": b"mine"},
    ],
)
def test_files_of_no_checkpoint_are_not_overwritten(files, tmp_path):
    with pytest.raises(ValueError, match="is in the way"):
        save(put(tmp_path, files), checkpoint("new", 1))
    assert_only(tmp_path, files)


def test_stale_shards_go_whatever_their_names(tmp_path):
    index = json.dumps({"weight_map": {"a": "part.safetensors", "b": "README.md"}}).encode()
    stale = {INDEX: index, "part.safetensors": b"", "model-00007-of-00009.safetensors": b""}
    save(put(tmp_path, checkpoint("old", 2) | stale | USERS), checkpoint("new", 1))
    assert_only(tmp_path, checkpoint("new", 1) | USERS)


def test_files_keep_their_modes_and_new_names_get_the_strictest(tmp_path):
    put(tmp_path, checkpoint("old", 1))
    for name, mode in {SINGLE: 0o600, "config.json": 0o664, "tokenizer.json": 0o640}.items():
        (tmp_path / name).chmod(mode)
    save(tmp_path, new := checkpoint("new", 2))
    modes = {name: (tmp_path / name).stat().st_mode & 0o777 for name in new}
    assert modes == dict.fromkeys(new, 0o600) | {"config.json": 0o664, "tokenizer.json": 0o640}


def test_linked_files_are_replaced_and_their_targets_kept(tmp_path):
    old, new = checkpoint("old", 1), checkpoint("new", 1)
    blobs, folder = put(tmp_path / "blobs", old), put(tmp_path / "folder", USERS)
    for name in old:
        (folder / name).symlink_to(f"../blobs/{name}")
    save(folder, new)
    assert_only(folder, new | USERS)
    assert_only(blobs, old)


def test_a_linked_subfolder_is_refused(tmp_path):
    theirs = put(tmp_path / "theirs", {DEFAULT: b"theirs"})
    folder = put(tmp_path / "folder", checkpoint("old", 1))
    (folder / DEFAULT).parent.symlink_to((theirs / DEFAULT).parent)
    with pytest.raises(ValueError, match="additional_chat_templates is in the way"):
        save(folder, checkpoint("new", 1))
    assert_only(theirs, {DEFAULT: b"theirs"})


def test_without_links_a_first_save_works_and_a_second_is_refused(tmp_path, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(os, "symlink", unsupported)
    save(tmp_path, checkpoint("old", 2))
    with pytest.raises(OSError, match="save to a new folder"):
        save(tmp_path, checkpoint("new", 2))
    assert_only(tmp_path, checkpoint("old", 2))


def test_a_second_save_at_the_same_time_is_refused(tmp_path):
    with replacing_checkpoint(tmp_path, set) as new:
        put(new, checkpoint("first", 1))
        with pytest.raises(ValueError, match="under way"):
            save(tmp_path, checkpoint("second", 1))
    assert_only(tmp_path, checkpoint("first", 1))


def test_a_file_and_the_hubs_cache_are_refused(tmp_path):
    with pytest.raises(ValueError, match="is a file"):
        save(put(tmp_path, USERS) / "README.md", checkpoint("new", 1))
    with pytest.raises(ValueError, match="Hugging Face cache"):
        save(tmp_path / "models--a--b" / "snapshots" / "0f3", checkpoint("new", 1))
    assert_only(tmp_path, USERS)
