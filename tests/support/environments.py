"""A Python environment with every package of this one, except pixkiln."""

import sysconfig
import venv
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")


def without_pixkiln(folder, *others):
    """Make it in `folder`, leaving out the `others` too. Returns the folder of its scripts."""
    venv.create(folder, symlinks=True)
    installed = Path(sysconfig.get_path("purelib"))
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for package in installed.iterdir():
        if not any(name in package.name for name in ("pixkiln", *others)):
            (site_packages / package.name).symlink_to(package)
    (site_packages / "startup.pth").write_text(str(STARTUP))
    for script in ("mlflow", "uvicorn"):
        text = Path(sysconfig.get_path("scripts"), script).read_text()
        (folder / "bin" / script).write_text(f"#!{folder}/bin/python\n{text}")
        (folder / "bin" / script).chmod(0o755)
    return folder / "bin"
