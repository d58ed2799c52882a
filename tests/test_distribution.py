import tomllib

import opsreg


def test_the_wheel_lists_every_package(root):
    project = tomllib.loads((root / "pyproject.toml").read_text())
    folders = [
        file.parent.relative_to(root)
        for top in ("opsreg", "export", "kernels", "lowering")
        for file in (root / top).rglob("__init__.py")
    ]
    found = {"opsreg." + ".".join(folder.parts) for folder in folders}
    assert {name.replace("opsreg.opsreg", "opsreg") for name in found} == set(
        project["tool"]["setuptools"]["packages"]
    )
    assert project["project"]["version"] == opsreg.__version__


def test_a_checkouts_root_does_not_hide_hugging_faces_kernels(python, root, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("from .parts import WHOSE")
    (tmp_path / "kernels/parts.py").write_text("WHOSE = 'theirs'")
    code = (
        f"import sys; sys.path.insert(2, {str(tmp_path)!r}); import kernels; print(kernels.WHOSE)"
    )
    assert python(code, cwd=root).stdout == "theirs\n"
