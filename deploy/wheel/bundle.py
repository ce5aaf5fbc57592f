"""Adds the daemon's shared libraries and all notices to an unpacked wheel, and checks its tag.

    bundle.py TAG TOOLCHAIN LINK_MAPS UNPACKED_WHEEL

auditwheel cannot do this. gRPC needs a newer libstdc++ than manylinux_2_28 promises, and auditwheel
neither bundles that library nor takes a bundled one into account.
"""

import dataclasses
import json
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

GLIBC = re.compile(r"(lib(c|m|dl|rt|pthread)|ld-linux[\w-]*)\.so\.\d")


@dataclasses.dataclass(frozen=True)
class Package:
    name: str
    version: str
    origin: str
    notices: tuple[Path, ...]


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def conda_packages(toolchain: Path) -> dict[Path, Package]:
    """The package of each of the toolchain's files."""
    owners: dict[Path, Package] = {}
    for path in (toolchain / "conda-meta").glob("*.json"):
        record = json.loads(path.read_text())
        folder = Path(record["extracted_package_dir"]) / "info/licenses"
        # The folder stands for its files if it has none, and is then reported as missing.
        notices = sorted(file for file in folder.rglob("*") if file.is_file()) or [folder]
        if "GCC-exception" in record["license"]:
            notices = [
                toolchain / "share/licenses/gcc-libs/RUNTIME.LIBRARY.EXCEPTION",
                Path("/usr/share/common-licenses/GPL-3"),
            ]
        elif record["name"] == "libgrpc":
            notices.append(Path(__file__).with_name("grpc-notice.txt"))
        elif record["name"] == "libprotobuf":
            # Only this has the notice of utf8_range, the part that gRPC uses.
            notices.append(toolchain / "include/google/protobuf/compiler/notices.h")
        origin = f"conda-forge, build {record['build']}"
        package = Package(record["name"], record["version"], origin, tuple(notices))
        owners |= {toolchain / file: package for file in record["files"]}
    return owners


def debian_package(file: Path) -> Package:
    found = subprocess.run(["dpkg-query", "-S", file], capture_output=True, text=True)
    if found.returncode != 0:
        sys.exit(f"{file} goes into the wheel, but belongs to no package, and so has no notice")
    owner = found.stdout.partition(": ")[0]
    name, version = run("dpkg-query", "-W", "-f", "${Package} ${Version}", owner).split()
    origin = platform.freedesktop_os_release()["NAME"]
    return Package(name, version, origin, (Path("/usr/share/doc", name, "copyright"),))


def aws_package(archive: Path) -> Package | None:
    """If cmake/aws.cmake has built it."""
    name, prefix = archive.stem.removeprefix("lib"), archive.parents[1]
    if not prefix.name.startswith("awscrt-"):
        return None
    folder = prefix / "licenses" / name
    notices = tuple(sorted(folder.glob("*"))) or (folder,)
    return Package(name, prefix.name.split("-")[1], "as in that version of awscrt", notices)


def linked_in(link_maps: Path) -> set[Path]:
    """The archives and objects that the linker was given from outside the build."""
    build = link_maps.parent
    files = {
        (build / name).resolve()
        for link_map in link_maps.iterdir()
        for name in re.findall(r"^LOAD (.*\.[ao])$", link_map.read_text(), re.MULTILINE)
    }
    if not files:
        sys.exit(f"{link_maps} does not tell what is linked in")
    return {file for file in files if not file.is_relative_to(build)}


def needed_by(toolchain: Path, file: Path) -> list[str]:
    names = run(toolchain / "bin/patchelf", "--print-needed", file).split()
    return [name for name in names if not GLIBC.fullmatch(name)]


def shared_libraries(toolchain: Path, daemon: Path) -> dict[str, Path]:
    libraries: dict[str, Path] = {}
    waiting = needed_by(toolchain, daemon)
    while waiting:
        name = waiting.pop()
        if name not in libraries:
            libraries[name] = (toolchain / "lib" / name).resolve(strict=True)
            waiting += needed_by(toolchain, libraries[name])
    return libraries


def add_notices(toolchain: Path, files: set[Path], folder: Path) -> None:
    owners = conda_packages(toolchain)
    packages = {owners.get(file) or aws_package(file) or debian_package(file) for file in files}
    missing = [
        f"{package.name} goes into the wheel, but its notice is missing: {notice}"
        for package in packages
        for notice in package.notices
        if not notice.is_file() or not notice.stat().st_size
    ]
    if missing:
        sys.exit("\n".join(sorted(missing)))
    for package in packages:
        (folder / package.name).mkdir(parents=True, exist_ok=True)
        for notice in package.notices:
            shutil.copyfile(notice, folder / package.name / notice.name)
    index = (f"{package.name} {package.version} ({package.origin})\n" for package in packages)
    (folder / "packages.txt").write_text("".join(sorted(index)))


def private_name(name: str) -> str:
    """Keeps a machine's own copy, preloaded or on LD_LIBRARY_PATH, from standing in for it."""
    return name.replace(".so", "-dcpd.so", 1)


def use_bundled(toolchain: Path, file: Path, folder: str) -> None:
    patchelf = toolchain / "bin/patchelf"
    renames = [
        word
        for name in needed_by(toolchain, file)
        for word in ("--replace-needed", name, private_name(name))
    ]
    run(patchelf, "--set-soname", file.name, *renames, file)
    run(patchelf, "--force-rpath", "--set-rpath", folder, file)


def binaries(wheel: Path) -> list[Path]:
    files = (file for file in wheel.rglob("*") if file.is_file())
    return [file for file in files if file.read_bytes().startswith(b"\x7fELF")]


def check_tag(tag: str, wheel: Path) -> None:
    promised = int(tag.split("_")[2])
    for file in binaries(wheel):
        for version in re.findall(r"Name: GLIBC_(\S+)", run("readelf", "--version-info", file)):
            if not version.startswith("2.") or int(version.split(".")[1]) > promised:
                sys.exit(f"{file.name} needs GLIBC_{version}, which is more than {tag} promises")


def main(tag: str, toolchain: Path, link_maps: Path, wheel: Path) -> None:
    daemon = wheel / "dcpd/lib/libdcpd.so"
    libraries = shared_libraries(toolchain, daemon)
    # No linker sees xxHash, which is compiled from its header, and Jansson's archive is a copy.
    unseen = (toolchain / "include/xxhash.h", Path("/usr/include/jansson.h"))
    files = {*libraries.values(), *linked_in(link_maps), *unseen}
    add_notices(toolchain, files, wheel / "dcpd/licenses")

    for file in binaries(wheel):
        if file != daemon:
            # The package loads its own libdcp before it imports the extension.
            allowed = {"libdcp.so.0"} if file.name == "_extension.abi3.so" else set()
            if needed := sorted(set(needed_by(toolchain, file)) - allowed):
                sys.exit(f"{file.name} may need only glibc, but needs {', '.join(needed)}")
            run(toolchain / "bin/patchelf", "--remove-rpath", file)

    bundled = daemon.with_name("bundled")
    bundled.mkdir()
    (strip,) = toolchain.glob("bin/*-conda-linux-gnu-strip")
    for name, library in libraries.items():
        run(strip, "--strip-unneeded", library, "-o", bundled / private_name(name))
        use_bundled(toolchain, bundled / private_name(name), "$ORIGIN")
    use_bundled(toolchain, daemon, "$ORIGIN/bundled")
    check_tag(tag, wheel)


if __name__ == "__main__":
    main(sys.argv[1], *(Path(argument).resolve() for argument in sys.argv[2:]))
