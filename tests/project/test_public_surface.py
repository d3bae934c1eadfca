import pkgutil

import riffle
from tests.project.public_surface import MODULES, PINNED, STACKS, public_surface


def test_the_public_surface_only_grows_and_only_on_purpose():
    pinned, found = {line for line in PINNED.read_text().splitlines() if not line.startswith(STACKS)}, public_surface()
    assert sorted(pinned - found) == [], "programs written against a release rely on these"
    assert sorted(found - pinned) == [], "document these, and run: python -m tests.project.public_surface"


def test_every_other_module_of_the_client_is_private():
    public = {f"riffle.{each.name}" for each in pkgutil.iter_modules(riffle.__path__) if not each.name.startswith("_")}
    assert public == {name for name in MODULES if name.startswith("riffle.")} | {"riffle.v1", *STACKS}
