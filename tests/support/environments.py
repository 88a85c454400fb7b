"""A Python environment with all that this one has, but pixkiln."""

import sysconfig
import venv
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")


def without_pixkiln(folder, *others):
    """Returns its scripts' folder."""
    venv.create(folder, symlinks=True)
    ours = Path(sysconfig.get_path("purelib"))
    theirs = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for package in ours.iterdir():
        if not any(name in package.name for name in ("pixkiln", *others)):
            (theirs / package.name).symlink_to(package)
    (theirs / "startup.pth").write_text(str(STARTUP))
    for script in ("mlflow", "uvicorn"):
        text = Path(sysconfig.get_path("scripts"), script).read_text()
        (folder / "bin" / script).write_text(f"#!{folder}/bin/python\n{text}")
        (folder / "bin" / script).chmod(0o755)
    return folder / "bin"
