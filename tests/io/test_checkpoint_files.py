import os
import pathlib
import shutil
import tempfile

import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.io.checkpoint_files import Directory

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"
OLD_STEP = "evojax_generation_12"


def save(path, step, mark=0):
    with (directory := Directory(path)).locked():
        directory.write(step, {"x": np.arange(3) + mark}, {}, {"mark": mark})


def newest(path):
    saved = Directory(path).read()
    assert not saved.damaged and saved.arrays["x"][0] == saved.info["mark"]
    return saved.step, saved.info["mark"]


@pytest.mark.parametrize(
    "name",
    [
        "runs/hidden=[64, 64]",
        "a*b?c#d%20e:f (g)+{h}|^$\\'\"",
        "größe 日本\n/run",
        "a.orbax-checkpoint-tmp/b.orbax-checkpoint-tmp",
        "gs:/a.__lock/x.zarr",
    ],
)
def test_any_name_works(name, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / name)
    assert Directory(tmp_path / name).read().step == 12
    save(tmp_path / name, 13)
    assert newest(tmp_path / name) == (13, 0)
    assert os.listdir(tmp_path) == [name.split("/")[0]]
    assert sorted(os.listdir(tmp_path / name)) == [OLD_STEP, "evojax_generation_13.npz", "lock"]


def test_the_folder_for_temporary_files_may_have_any_name_too(tmp_path, monkeypatch):
    (scratch := tmp_path / "job[4]").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert Directory(shutil.copytree(FIXTURE, scratch / "run")).read().step == 12


def test_only_our_own_files_are_deleted_or_changed(tmp_path):
    own = [
        "lock",
        "model.orbax-checkpoint-tmp/weights",
        "evojax_generation_best.npz",
        "evojax_generation_0.npz",
        "evojax_generation_01.npz",
        "evojax_generation_1.npz.bak",
        ".evojax_generation_1.npz.mine.tmp",
        "evojax_generation_8",
        "evojax_generation_9.npz/notes.txt",
    ]
    draft = f".evojax_generation_7.npz.{'a' * 32}.tmp"
    for name in *own, draft:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    for step in range(1, 5):
        save(tmp_path, step, mark=1)
    for step in 0, 9:
        with pytest.raises(FileExistsError, match="in the way"):
            save(tmp_path, step)
    assert newest(tmp_path) == (4, 1)
    assert all((tmp_path / name).read_text() == "mine" for name in own)
    ours = set(os.listdir(tmp_path)) - {name.split("/")[0] for name in own}
    assert ours == {"evojax_lock", *(f"evojax_generation_{step}.npz" for step in (2, 3, 4))}
    with Directory(tmp_path).locked(), pytest.raises(BlockingIOError):
        save(tmp_path, 5)


def test_a_step_is_replaced_with_a_whole_one_there_at_every_moment(tmp_path, monkeypatch):
    run = tmp_path / "run"
    save(run, 0, mark=1)
    with monkeypatch.context() as patch:  # The copy is what a kill just before the rename leaves.
        patch.setattr(os, "fsync", lambda _: shutil.copytree(run, tmp_path / "killed"))
        save(run, 0, mark=2)
    assert (newest(tmp_path / "killed"), newest(run)) == ((0, 1), (0, 2))
    assert len(os.listdir(tmp_path / "killed")) == 3
    save(tmp_path / "killed", 0, mark=3)
    assert newest(tmp_path / "killed") == (0, 3) and len(os.listdir(tmp_path / "killed")) == 2


def test_a_file_takes_the_place_of_an_older_releases_step_and_leaves_it_be(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    for step in range(12, 16):
        save(tmp_path, step, mark=step)
        assert newest(tmp_path) == (step, step)
    assert (tmp_path / OLD_STEP / "manifest").is_dir()


def test_an_older_releases_step_is_read_where_a_kill_left_it(tmp_path):
    shutil.copytree(FIXTURE / OLD_STEP, tmp_path / f"{OLD_STEP}.evojax-new")
    assert Directory(tmp_path).read().step == 12


@pytest.mark.parametrize(
    "damage",
    [
        lambda step: shutil.rmtree(step / "arrays"),
        lambda step: (shutil.rmtree(step), step.mkdir()),
        lambda step: (x := step / "manifest/metadata").write_text(x.read_text().replace("6", "7")),
    ],
)
def test_an_older_releases_step_that_is_damaged_is_passed_over(damage, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    damage(shutil.copytree(FIXTURE / OLD_STEP, tmp_path / "evojax_generation_20"))
    saved = Directory(tmp_path).read()
    assert (saved.step, [x.step for x in saved.damaged]) == (12, [20])


def test_load_says_what_a_checkpoint_is_for(tmp_path):
    save(tmp_path, 1)
    with pytest.raises(ValueError, match=r"holds no solution.*checkpoint_dir"):
        el.load(tmp_path / "evojax_generation_1.npz")
