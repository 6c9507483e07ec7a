import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from autotune.check.baseline import FILE_NAME
from tests.support import ROOT, assert_refused, command, write_checkpoint

PROGRAM = """
import jax, jax.numpy as jnp
from helper import logits

def step(cache, head, x):
    print("tracing")
    return cache.at[:, :64].set(x.astype(cache.dtype)), logits(x, head)

def make_args(batch):
    return jnp.zeros((batch, 1024, 64), jnp.int8), jnp.zeros((64, 4096)), jnp.zeros((batch, 64, 64))

def factory():
    return step, make_args, {"donate_argnums": 0}
"""
HELPER = "def logits(x, head):\n    return (x[:, -1:] @ head).argmax(-1)[:, -1]\n"
FUNCTIONS = """
[[tool.autotune.checks]]
name = "bytes"
function = "program:factory"
batch-size = 16
tolerance = "1%"

[[tool.autotune.checks]]
name = "batch"
function = "program:factory"
memory = "8MiB"
"""
MODEL = '[[checks]]\nname = {}\nmodel = "model"\nmax-input-length = 24\nmax-output-length = 12\nbatch-size = 4\n'


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture(scope="module")
def accepted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in (("program.py", PROGRAM), ("helper.py", HELPER), ("pyproject.toml", FUNCTIONS)):
        (folder / name).write_text(text)
    assert command("check", "--update", cwd=folder).returncode == 0
    return folder


@pytest.fixture
def project(accepted, tmp_path):
    return shutil.copytree(accepted, tmp_path / "project", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture
def models(tmp_path):
    """A check file that is not in the current folder, with a relative path in it."""
    write_checkpoint(tmp_path / "model")
    (tmp_path / "checks.toml").write_text(MODEL.format('"chat"'))
    return tmp_path / "checks.toml"


def test_an_unchanged_project_passes_elsewhere_with_the_same_baseline_and_no_compile(project, accepted):
    done = command("check", "--update", "--json", "--config", project / "pyproject.toml")
    assert (done.returncode, json.loads(done.stdout)["compiles"]) == (0, 0)
    assert (project / FILE_NAME).read_bytes() == (accepted / FILE_NAME).read_bytes()
    assert str(accepted.parent) not in (project / FILE_NAME).read_text()


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("program.py", "jnp.int8", "jnp.float32", r"argument args\[0\] f32\[\d+,1024,64\]"),
        ("helper.py", "x[:, -1:]", "x", r"temporary \(at helper.py:2\) .*dot_general f32\[(\d+,64|\d{4,}),4096\]"),
        ("program.py", '{"donate_argnums": 0}', "{}", r"output .*result.* s8\[\d+,1024,64\]"),
    ],
    ids=["cache in float32", "logits for every position", "lost donation"],
)
def test_a_planted_fault_is_caught_and_named(file, old, new, named, project):
    edit(project / file, old, new)
    done = command("check", "--json", cwd=project)
    assert done.returncode == 1
    for check in json.loads(done.stdout)["checks"]:
        assert check["status"] == "regressed"
        assert any(re.fullmatch(named, change["what"]) for change in check["changes"]), check["changes"]
        assert all(change["change"] for change in check["changes"][1:])
        assert ("donate argument 0" in [each["change"] for each in check["advice"]]) == (new == "{}")


def test_the_life_of_a_baseline(models, invoke):
    def check(*flags):
        done = invoke("check", "--config", models, *flags)
        return done.returncode, done.stdout

    assert check()[0] == 1
    assert [check("--update")[0], check()[0]] == [0, 0]
    edit(models, "max-output-length = 12", "max-output-length = 2")
    code, shown = check()
    assert (code, "improved" in shown, "--update" in shown) == (0, True, True)
    check("--update")
    edit(models, "max-output-length = 2", "max-output-length = 12")
    edit(models.with_name(FILE_NAME), '"jaxlib": "', '"jaxlib": "old-')
    code, shown = check()
    assert code == 1
    assert all(phrase in shown for phrase in ("kv_cache[*].keys", "max-output-length 2 -> 12", "jaxlib old-"))
    edit(models, "= 4", '= 4\ntolerance = "1MiB"')
    assert check()[0] == 0
    edit(models, "= 4", '= 4\nmax-memory = "100KiB"')
    assert [check()[0], check("--update")[0], "over max-memory" in check()[1]] == [1, 1, True]
    edit(models, '"chat"', '"renamed"')
    assert "The baseline chat has no check" in check()[1]


def test_a_smaller_largest_batch_is_judged_by_the_tolerance_and_the_minimum(models, invoke):
    edit(models, "batch-size = 4", 'memory = "64MiB"\nmax-batch-size = 4')
    invoke("check", "--config", models, "--update")
    edit(models, "max-batch-size = 4", "max-batch-size = 2")
    original, codes = models.read_text(), []
    for more in ("", 'tolerance = "49%"', 'tolerance = "50%"', 'tolerance = "50%"\nmin-batch-size = 3'):
        models.write_text(original + more)
        codes.append(invoke("check", "--config", models).returncode)
    assert codes == [1, 1, 0, 1]


def test_one_broken_case_hides_nothing_and_keeps_its_baseline(models, invoke):
    models.write_text("\ufeff" + (MODEL.format('"a"') + MODEL.format('"b"')).replace("\n", "\r\n"))
    invoke("check", "--config", models, "--update")
    before = models.with_name(FILE_NAME).read_bytes()
    models.write_text(MODEL.format('"a"').replace('"model"', '"gone"') + MODEL.format('"b"'))
    done = invoke("check", "--config", models, "--update", "--json")
    assert (done.returncode, [each["status"] for each in json.loads(done.stdout)["checks"]]) == (2, ["error", "passed"])
    assert models.with_name(FILE_NAME).read_bytes() == before


def test_an_interrupted_update_leaves_the_old_baseline_whole(models, invoke, monkeypatch):
    invoke("check", "--config", models, "--update")
    before = models.with_name(FILE_NAME).read_bytes()
    edit(models, '"chat"', '"other"')
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
    assert_refused(invoke("check", "--config", models, "--update"), 2, "No space")
    assert models.with_name(FILE_NAME).read_bytes() == before
    assert not list(models.parent.glob(".*.tmp"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("batch-size", "bach-size", "'bach-size' is not known; did you mean batch-size"),
        ("batch-size", "Batch_Size", "did you mean batch-size"),
        ("= 4", '= "4"', "batch-size must be a whole number"),
        ("= 4", "= true", "batch-size must be"),
        ("= 4", '= 4\ntolerance = "lots"', "tolerance"),
        ("= 4", "= 4\nmax-memory = 8", "did you mean 8GiB"),
        ("= 4", "= 4\n" + MODEL.format('"chat"'), "duplicate"),
        ("batch-size = 4", "", "depend on the machine"),
        ('name = "chat"', "", "check 1: it has no name"),
        ('model = "model"', 'function = "a:b"', "max-input-length applies to a model"),
        ("[[checks]]", "[checks]", "no checks"),
        ("[[checks]]", "[[checks", "not valid TOML"),
        (MODEL.format('"chat"'), "[tool.autotune]", "no checks"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_check_file_names_the_file_and_the_key(old, new, said, models, invoke):
    edit(models, old, new)
    assert_refused(invoke("check", "--config", models), 2, "checks.toml", said)


@pytest.mark.parametrize(
    ("text", "said", "update"),
    [
        ("{\n<<<<<<< HEAD\n=======\n>>>>>>> other\n}", "merge-conflict", 0),
        ('{"version": 1, "checks": {"chat": {"batch_size": "4"}}}', "batch_size", 0),
        ('{"version": 2, "checks": {}}', "version 2, from a newer", 2),
    ],
)
def test_a_bad_baseline_is_refused(text, said, update, models, invoke):
    models.with_name(FILE_NAME).write_text(text)
    assert_refused(invoke("check", "--config", models), 2, FILE_NAME, said)
    assert invoke("check", "--config", models, "--update").returncode == update


def test_a_name_that_the_console_cannot_encode_is_escaped(models):
    models.write_text(MODEL.format('"模型"'), encoding="utf-8")
    done = command("check", "--config", models, "--update", env={"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, r"\u6a21\u578b" in done.stdout) == (0, True), done.stderr


def test_a_name_stays_text_in_every_report(models, invoke, tmp_path):
    name = "[red]<b>a|b</b> `x` @all 100%,::\n::error::\x1b[2J&"
    models.write_text(MODEL.format(json.dumps(name)))
    shown, env = (
        name.replace("\n", r"\n").replace("\x1b", r"\x1b"),
        {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")},
    )
    done = invoke("check", "--config", models, "--markdown", tmp_path / "a.md", "--junit", tmp_path / "a.xml", env=env)
    case = ElementTree.parse(tmp_path / "a.xml").find("testsuite/testcase")
    assert (case.get("name"), case.find("failure").get("type")) == (shown, "no baseline")
    page = ElementTree.fromstring(f"<p>{MarkdownIt().enable('table').render((tmp_path / 'a.md').read_text())}</p>")
    assert [cell.findtext("code") or cell.text for cell in page.iter("td")][:2] == [shown, "no baseline"]
    assert (tmp_path / "summary").read_text() == (tmp_path / "a.md").read_text()
    stop, resume, annotation = (line for line in done.stdout.splitlines() if line.lstrip().startswith("::"))
    assert (resume, annotation.count("::"), "100%25%2C%3A%3A" in annotation) == (f"::{stop.split('::')[2]}::", 2, True)
    assert shown in done.stdout


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_example_workflow_is_valid():
    done = subprocess.run(["actionlint", Path(ROOT, "examples", "memory-workflow.yml")], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
