"""`haat init`."""

from pathlib import Path

from .console import show
from .files import atomic_write


def copy_templates(folder: Path) -> None:
    """Write options/ and datasets/README.md. Files that are already there are kept."""
    package = Path(__file__).parent
    root = package / "templates" if (package / "templates").is_dir() else package.parent
    for source in [*sorted(root.glob("options/*.yml")), root / "datasets" / "README.md"]:
        target = folder / source.relative_to(root)
        show(f"{'kept ' if target.exists() else 'wrote'} {target}")
        if not target.exists():
            with atomic_write(target) as file:
                file.write(source.read_bytes())
