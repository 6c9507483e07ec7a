import json
import shutil
import zipfile

import autotune
from tests.support import ROOT, python


def test_a_wheel_holds_everything_under_one_name_and_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for folder in ("autotune", "models"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "cli.py"):
        shutil.copy(ROOT / file, source)
    built = python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    code = {str(file.relative_to(source)) for file in (source / "autotune").rglob("*") if file.is_file()}
    assert names == code | {f"autotune/catalog/{file.name}" for file in (source / "models").iterdir()}
    script = "import sys, autotune.cli; print(autotune.__file__, file=sys.stderr); autotune.cli.main()"
    done = python("-c", script, "models", "--json", cwd=tmp_path, env={"PYTHONPATH": tmp_path / "site"})
    assert done.stderr.startswith(str(tmp_path / "site"))
    assert len(json.loads(done.stdout)["models"]) == len(list((ROOT / "models").iterdir()))


def test_every_public_name_can_be_imported():
    assert [getattr(autotune, name).__name__ for name in autotune.__all__] == autotune.__all__
