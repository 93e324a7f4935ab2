import itertools
import os
import pathlib
import shutil
import tempfile

import numpy as np
import orbax.checkpoint as ocp
import pytest

from evojax_lab.io.checkpoint_files import Directory

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"


def save(path, step, mark=0):
    with (directory := Directory(path)).locked():
        directory.write(step, {"x": np.arange(3) + mark}, {"mark": mark})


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
    save(tmp_path / name, 1)
    assert newest(tmp_path / name) == (1, 0)
    assert os.listdir(tmp_path) == [name.split("/")[0]]
    assert sorted(os.listdir(tmp_path / name)) == ["evojax_generation_1", "lock"]


def test_the_folder_for_temporary_files_may_have_any_name_too(tmp_path, monkeypatch):
    (scratch := tmp_path / "job[4]").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    save(scratch / "run", 1)
    assert newest(scratch / "run") == (1, 0)


def test_only_our_own_files_are_deleted_or_changed(tmp_path):
    save(tmp_path, 0)
    (tmp_path / "lock").unlink()
    own = [
        "lock",
        "model.orbax-checkpoint-tmp/weights",
        "evojax_generation_best.orbax-checkpoint-tmp/weights",
        "evojax_generation_0/notes.txt",
        "evojax_generation_01/arrays/copy",
        "evojax_generation_1.bak/arrays/copy",
        "evojax_generation_8",
        "evojax_generation_9/notes.txt",
    ]
    drafts = [
        f"evojax_generation_{x}.orbax-checkpoint-tmp/arrays/half" for x in ("7", "1.evojax-new")
    ]
    for name in own + drafts:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    for step in range(4):
        save(tmp_path, step, mark=1)
    with pytest.raises(FileExistsError, match="in the way"):
        save(tmp_path, 9)
    assert newest(tmp_path) == (3, 1)
    assert all((tmp_path / name).read_text() == "mine" for name in own)
    assert os.listdir(tmp_path / "evojax_generation_0") == ["notes.txt"]
    ours = set(os.listdir(tmp_path)) - {name.split("/")[0] for name in own}
    assert ours == {"evojax_lock", *(f"evojax_generation_{step}" for step in (1, 2, 3))}
    with Directory(tmp_path).locked(), pytest.raises(BlockingIOError):
        save(tmp_path, 4)


def test_a_step_is_replaced_with_a_whole_one_there_at_every_moment(tmp_path, monkeypatch):
    run, count = tmp_path / "run", itertools.count()
    save(run, 0, mark=1)

    def copying_first(change):
        def call(*args, **kwargs):
            shutil.copytree(run, tmp_path / f"killed_{next(count):02}")
            return change(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in "rename", "rmdir":
            patch.setattr(os, name, copying_first(getattr(os, name)))
        save(run, 0, mark=2)
    moments = sorted(tmp_path.glob("killed_*"))
    found = [newest(x) for x in moments]
    assert found == sorted(found) and set(found) == {(0, 1), (0, 2)}
    for folder in moments[0], moments[-3], moments[-1]:
        save(folder, 0, mark=3)
        assert newest(folder) == (0, 3) and len(os.listdir(folder)) == 2


def test_steps_are_laid_out_as_in_version_1_and_orbax_reads_them(tmp_path):
    def layout(step):
        return {x.relative_to(step) for x in step.rglob("*") if x.parent.name != "d"}

    save(tmp_path, 12, mark=5)
    assert layout(tmp_path / "evojax_generation_12") == layout(FIXTURE / "evojax_generation_12")
    options = ocp.CheckpointManagerOptions(step_prefix="evojax_generation")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert manager.restore(12)["manifest"]["info"] == {"mark": 5}
    assert Directory(FIXTURE).read().step == 12
