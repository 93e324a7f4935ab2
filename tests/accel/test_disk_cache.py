"""Programs kept between processes. Here a process is one with its memory of programs cleared."""

import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from evojax_lab.accel import placement, programs
from evojax_lab.accel.compiling import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(disk_cache.VARIABLE, raising=False)
    return tmp_path / "evojax_lab" / "programs"


def was_found(scale=2.0):
    """Run a program as a new process would, check it, and tell whether it came from a file."""
    events = []

    def listen(event, **_):
        events.append(event)

    def scaled(x):
        return x * np.full(3, scale, np.float32)

    programs._cache.clear()
    jax.monitoring.register_event_listener(listen)
    try:
        result = programs.Programs(placement.make_mesh(None))(scaled, np.ones(3, np.float32))
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert result.tolist() == [scale] * 3
    return "/jax/compilation_cache/cache_hits" in events


def test_a_program_is_found_again_but_not_after_an_edit(folder):
    settings = dict(jax.config.values)
    assert [was_found(), was_found(), was_found(3.0), was_found()] == [False, True, False, True]
    jax.jit(lambda x: jnp.cos(x) + 17)(1.0)
    assert len(list(folder.iterdir())) == 2 and jax.config.values == settings


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "harm",
    [
        flip_a_bit,
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:100]),
        lambda file: file.chmod(0o666),
    ],
)
def test_a_file_that_cannot_be_trusted_is_replaced(folder, harm):
    was_found()
    harm(*folder.iterdir())
    assert [was_found(), was_found()] == [False, True]


def test_a_file_under_another_name_is_not_run(folder):
    was_found()
    (first,) = folder.iterdir()
    was_found(3.0)
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert not was_found(3.0)


@pytest.mark.parametrize(
    ("owner", "name"), [(disk_cache, "_processor"), (os, "geteuid"), (os, "sched_getaffinity")]
)
def test_another_processor_or_user_compiles_its_own(folder, monkeypatch, owner, name):
    was_found()
    monkeypatch.setattr(owner, name, lambda *_: range(999))
    assert not was_found()


def test_a_folder_that_cannot_be_made_or_written_costs_only_time(folder, monkeypatch):
    folder.parent.write_text("in the way")
    assert [was_found(), was_found()] == [False, False]
    folder.parent.unlink()

    def is_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", is_full)
    assert not was_found() and not list(folder.iterdir())


def test_the_longest_unused_go_at_the_limit(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAX_BYTES", 9 * 132)
    files = disk_cache.Files(folder)
    for i in range(9):
        files.put(str(i), bytes(100))
        os.utime(files._file(str(i)), (i, i))
    assert files.get("0") == bytes(100)
    files.put("new", bytes(100))
    files.put("too large", bytes(200))
    missing = [x for x in [*"012345678", "new", "too large"] if files.get(x) is None]
    assert missing == ["1", "too large"]


@pytest.mark.parametrize(
    "switch", [(disk_cache.VARIABLE, "0"), (disk_cache.VARIABLE, "off"), ("EVOJAX_LAB_PLAIN", "1")]
)
def test_it_can_be_switched_off(folder, monkeypatch, switch):
    monkeypatch.setenv(*switch)
    assert not was_found() and not folder.exists()


def test_the_users_own_cache_wins_even_if_it_is_set_later(folder, tmp_path):
    was_found()
    own = {"jax_compilation_cache_dir": str(tmp_path / "own")}
    own["jax_persistent_cache_min_compile_time_secs"] = 0
    before = {name: jax.config.values[name] for name in own}
    try:
        for setting in own.items():
            jax.config.update(*setting)
        assert [was_found(3.0), was_found(3.0)] == [False, True]
    finally:
        for setting in before.items():
            jax.config.update(*setting)
        compilation_cache.reset_cache()
    assert len(list(folder.iterdir())) == 1 and list((tmp_path / "own").iterdir())


def test_a_relative_cache_home_is_ignored(folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "here")
    assert disk_cache.folder() == pathlib.Path.home() / ".cache" / "evojax_lab" / "programs"
