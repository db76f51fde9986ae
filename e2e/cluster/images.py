"""The operator and CPU trainer images, built from the project's Dockerfiles and named by their content.

Each is two images: the dependencies, which change only with the requirements, and a thin layer of
Drawbar's code on top.
"""

import importlib.metadata
import re
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.builders import Builder
from e2e.cluster.paths import CHECKOUT
from e2e.cluster.shell import run, step
from e2e.cluster.tools import cached, fingerprint, install_conda, locked, unpack_debs

CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
BASE_PACKAGES = ("base-files", "bash", "coreutils", "dash", "grep", "libc-bin", "libstdc++6", "netbase")


@dataclass(frozen=True)
class Recipe:
    name: str
    folder: str
    code: tuple[str, ...]
    extras: tuple[str, ...]
    packages: tuple[str, ...] = ()
    torch: bool = False

    @property
    def dockerfile(self) -> Path:
        return CHECKOUT / self.folder / "Dockerfile"


OPERATOR = Recipe("operator", "operator", ("crds/drawbar_api", "operator/drawbar_operator"), ("operator",))
TRAINER = Recipe(
    "trainer",
    "trainer-image",
    ("crds/drawbar_api", "trainer-image/drawbar"),
    ("train", "probe"),
    packages=("accelerate", "lightning", "torchdata"),
    torch=True,
)


@dataclass(frozen=True)
class Image:
    name: str
    dependencies: str


def build(builder: Builder, recipe: Recipe) -> Image:
    with locked("images"):
        dependencies = _build_dependencies(builder, recipe)
        content = fingerprint(dependencies, recipe.dockerfile.read_text(), *_code(recipe))
        name = f"localhost/drawbar-{recipe.name}:{content}"
        if not builder.has(name):
            with step(f"Building the {recipe.name} image"):
                builder.build(name, recipe.dockerfile, CHECKOUT, {"DEPENDENCIES": dependencies})
    return Image(name, dependencies)


def build_from_folder(builder: Builder, name: str, root: Path, *instructions: str) -> str:
    """An image of the files in `root`, which is a folder of the cache and so never changes."""
    image = f"localhost/drawbar-{name}:{fingerprint(root.name, instructions)}"
    if not builder.has(image):
        with tempfile.TemporaryDirectory() as scratch:
            dockerfile = Path(scratch) / "Dockerfile"
            dockerfile.write_text("\n".join(["FROM scratch", "COPY . /", *instructions]))
            builder.build(image, dockerfile, root, {})
    return image


def _code(recipe: Recipe) -> Iterator[tuple[str, bytes]]:
    for package in recipe.code:
        for path in sorted((CHECKOUT / package).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                yield str(path.relative_to(CHECKOUT)), path.read_bytes()


def _build_dependencies(builder: Builder, recipe: Recipe) -> str:
    pyproject = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    project = pyproject["project"]
    requirements = {*project["dependencies"], *recipe.packages, *pyproject["build-system"]["requires"]}
    requirements |= _expand(project["optional-dependencies"], recipe.extras)
    arguments = {}
    if recipe.torch:
        # The version that the unit tests run on.
        arguments = {
            "TORCH": f"torch=={importlib.metadata.version('torch').partition('+')[0]}",
            "EXTRAS": ",".join(recipe.extras),
            "PACKAGES": " ".join(recipe.packages),
            "SYSTEM_PACKAGES": "",
        }
    stages = recipe.dockerfile.read_text().partition("\nFROM ${DEPENDENCIES}")[0]
    instructions = [line for line in stages.splitlines() if not line.startswith("#")]
    content = fingerprint(sorted(requirements), project["version"], arguments, instructions, _base_key())
    image = f"localhost/drawbar-{recipe.name}-dependencies:{content}"
    if builder.has(image):
        return image

    flags = ["--target=dependencies"]
    if shutil.which("apt-get"):
        wheels = _wheels(sorted(requirements), arguments.get("TORCH"))
        arguments |= {"BASE": _build_base(builder), "PIP_NO_INDEX": "1"}
        flags.append(f"--build-context=wheels={wheels}")
    elif recipe.torch:
        # This machine's wheels may not suit the image, so the build fetches its own.
        arguments["TORCH_INDEX"] = CPU_TORCH_INDEX
    with step(f"Installing the {recipe.name} image's dependencies (once; torch takes a few minutes)"):
        builder.build(image, recipe.dockerfile, CHECKOUT, arguments, *flags)
    return image


def _expand(extras: dict[str, list[str]], wanted: tuple[str, ...]) -> set[str]:
    """The requirements of these extras, and of the extras that they name in turn."""
    found = set()
    for requirement in (requirement for extra in wanted for requirement in extras[extra]):
        if nested := re.fullmatch(r"drawbar\[(.*)]", requirement):
            found |= _expand(extras, tuple(name.strip() for name in nested[1].split(",")))
        else:
            found.add(requirement)
    return found


def _wheels(requirements: list[str], torch: str | None) -> Path:
    """Fetched by this machine's pip, with its settings, so that builds need no network."""

    def fetch(folder: Path) -> None:
        pip = (sys.executable, "-m", "pip", "wheel", "--wheel-dir", folder, "--find-links", folder)
        pinned = [f"{torch}+cpu"] if torch else []
        with step("Fetching wheels"):
            if pinned and run(*pip, "--no-deps", *pinned, check=False).returncode:
                run(*pip, "--no-deps", "--index-url", CPU_TORCH_INDEX, *pinned)
            run(*pip, *pinned, *requirements)

    return cached("wheels", (requirements, torch, _base_key()), fetch)


def _base_key() -> tuple[str, ...]:
    return (f"python={sys.version_info.major}.{sys.version_info.minor}", *BASE_PACKAGES)


def _build_base(builder: Builder) -> str:
    """Stands in for python:slim with no registry: this machine's distribution and Python version."""
    python = _base_key()[0]

    def fill(root: Path) -> None:
        unpack_debs(BASE_PACKAGES, root, self_contained=True)
        install_conda((python, "pip"), root / "usr/local", runs_at="/usr/local")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\n")
        (root / "etc/nsswitch.conf").write_text("hosts: files dns\n")
        run("chmod", "-R", "a+rX", root)

    root = cached("base", _base_key(), fill)
    return build_from_folder(builder, "base", root, "ENV PATH=/usr/local/bin:/usr/bin:/usr/sbin")
