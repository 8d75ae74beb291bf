"""python -m trl_gqa_adapter run | doctor."""

import json
import os
import signal
import sys
from pathlib import Path

import peft
import pytest
import transformers
from training import python, torchrun

import trl_gqa_adapter
from trl_gqa_adapter.__main__ import main
from trl_gqa_adapter.attention import maths, prompt_states

RUN = ("-m", "trl_gqa_adapter", "run")
DESCRIBE = """
import json, pickle, sys
class Mine: ...
pickle.dumps(Mine())
print(json.dumps([sys.argv, sys.path[0], __name__, __file__, __package__, sys.modules["__main__"].Mine is Mine]))
raise SystemExit(7)
"""
REPORT_PATCHES = """
import os, sys
def is_patched():
    return "trl_gqa_adapter.patch_state" in sys.modules and sys.modules["trl_gqa_adapter.patch_state"].patched
"""


@pytest.mark.parametrize("target", [("folder/script.py",), ("-m", "folder.script")])
def test_the_script_sees_what_it_would_see_under_python(tmp_path, target):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/script.py").write_text("\ufeff# 日本語" + DESCRIBE, encoding="utf-8")
    arguments = (*target, "--help", "--", "-m", "two words")
    plain, ours = (python(*prefix, *arguments, cwd=tmp_path, check=False) for prefix in ((), RUN))
    assert (ours.returncode, ours.stderr) == (7, "")
    assert json.loads(ours.stdout) == json.loads(plain.stdout)


def test_an_exception_exits_with_1(tmp_path):
    (tmp_path / "script.py").write_text("raise KeyError('mine')")
    result = python(*RUN, tmp_path / "script.py", check=False)
    assert result.returncode == 1 and "KeyError: 'mine'" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [(["no.py"], "no such file"), (["-m", "no.such"], "no module"), ([], "usage")]
)
def test_bad_arguments(arguments, message):
    result = python(*RUN, *arguments, check=False)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


def test_dataloader_workers_are_patched(tmp_path):
    (tmp_path / "script.py").write_text(
        REPORT_PATCHES
        + """
def collate(rows):
    return is_patched()
if __name__ == "__main__":
    from torch.utils.data import DataLoader
    for method in ("fork", "spawn"):
        print(*DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context=method))
"""
    )
    assert python(*RUN, tmp_path / "script.py").stdout.split() == ["True", "True"]


def test_under_torchrun_and_accelerate(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(REPORT_PATCHES + "open(sys.argv[2] + os.environ.get('RANK', ''), 'w').write(str(is_patched()))")
    torchrun(*RUN, script, "--output_dir", tmp_path / "rank")
    python("-m", "accelerate.commands.launch", "--cpu", *RUN, script, "--output_dir", tmp_path / "alone")
    assert [(tmp_path / name).read_text() for name in ("rank0", "rank1", "alone")] == ["True"] * 3


@pytest.mark.parametrize("start", ["parent.py", "./parent.sh", "parent-on-path"])
def test_every_python_in_the_tree_is_patched_and_keeps_its_own_sitecustomize(tmp_path, start):
    (tmp_path / "bin").mkdir()
    (tmp_path / "sitecustomize.py").write_text("MINE = 'mine'")
    (tmp_path / "child.py").write_text(REPORT_PATCHES + "import sitecustomize\nprint(is_patched(), sitecustomize.MINE)")
    (tmp_path / "parent.py").write_text("import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])\nexit(3)")
    for name in ("parent.sh", "bin/parent-on-path"):
        (tmp_path / name).write_text(f'#!/bin/sh\n"{sys.executable}" parent.py')
        (tmp_path / name).chmod(0o755)
    paths = {"PYTHONPATH": str(tmp_path), "PATH": str(tmp_path / "bin") + os.pathsep + os.environ["PATH"]}
    result = python(*RUN, start, cwd=tmp_path, environment=paths, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (3, "True mine\n", "")
    assert python("child.py", cwd=tmp_path, environment=paths).stdout == "False mine\n"


@pytest.mark.parametrize("command", [[], ["run"], ["export"], ["doctor"]])
def test_the_console_script_has_help(command):
    script = Path(sys.executable).with_name("trl-gqa-adapter")
    assert python(script, *command, "--help").stdout.startswith(" ".join(["usage: trl-gqa-adapter", *command]))


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert transformers.__version__ in report and peft.__version__ in report and "FAILED" not in report
    assert all(f"{entry.state:<8} {entry.name}: {entry.reason}" in report for entry in trl_gqa_adapter.status())


def test_doctor_fails_when_the_maths_is_wrong(capsys, monkeypatch):
    def heads_out_of_order(keys, values, *rest):
        return maths.fold_prompt(keys.flip(0), values.flip(0), *rest)

    monkeypatch.setattr(prompt_states, "fold_prompt", heads_out_of_order)
    assert main(["doctor"]) == 1
    assert "FAILED   outputs and gradients" in capsys.readouterr().out


def executable(file, text):
    file.write_bytes(text.encode())
    file.chmod(0o755)


@pytest.mark.parametrize(
    ("target", "output"),
    [("./tool.py", "another"), ("./tool", "another"), ("tool", "another"), ("tool.py", "ours"), ("./plain", "a shell")],
)
def test_which_interpreter_runs_a_file(tmp_path, target, output):
    executable(tmp_path / "python-of-another-environment", "#!/bin/sh\necho another")
    for name in ("tool", "tool.py"):
        executable(tmp_path / name, f"#!/usr/bin/env {tmp_path}/python-of-another-environment\nprint('ours')")
    executable(tmp_path / "plain", "echo a shell")
    assert python(*RUN, target, cwd=tmp_path).stdout == f"{output}\n"


def test_a_first_line_that_ends_as_on_windows_is_named(tmp_path):
    executable(tmp_path / "tool", "#!/bin/sh\r\necho hello\r\n")
    result = python(*RUN, tmp_path / "tool", check=False)
    assert result.returncode == 2 and "#!/bin/sh\\r" in result.stderr and "Traceback" not in result.stderr


def test_a_command_dies_of_a_closed_pipe():
    assert python(*RUN, "sh", "-c", "kill -PIPE $$", check=False).returncode == -signal.SIGPIPE


def test_the_console_script_finds_a_module_in_the_current_directory(tmp_path):
    (tmp_path / "mine.py").write_text("print('found')")
    script = Path(sys.executable).with_name("trl-gqa-adapter")
    assert python(script, "run", "-m", "mine", cwd=tmp_path).stdout == "found\n"
