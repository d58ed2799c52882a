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
