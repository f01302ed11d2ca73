"""setup.py, run for macOS with clang and open-source headers. The results are inspected, never run."""

import re
import sys
from pathlib import Path

import pytest
from support.toolchain import build_in_place, missing, require_fetched, require_programs, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Mac builds the real thing")

MACOS = "11.0"
SUFFIX = ".cpython-311-darwin.so"
LIBCXX = Path("/usr/lib/llvm-19/include/c++/v1")
SYSTEM_LIBRARIES = {"/usr/lib/libSystem.B.dylib", "/usr/lib/libc++.1.dylib"}
LIBOBJC = "/usr/lib/libobjc.A.dylib"
# Exported by libobjc for the compiler's use, and so not declared in its headers.
OBJC_COMPILER_SUPPORT = ["objc_begin_catch", "objc_end_catch", "__objc_personality_v0", "OBJC_EHTYPE_id"]


def write_stub(path, install_name, symbols):
    exports = f"exports:\n  - targets: [arm64-macos]\n    symbols: {symbols}\n" if symbols else ""
    header = f"--- !tapi-tbd\ntbd-version: 4\ntargets: [arm64-macos]\ninstall-name: '{install_name}'\n"
    path.write_text(f"{header}{exports}...\n")


def declared_in_objc_headers(include):
    text = "".join(header.read_text() for header in (include / "objc").glob("*.h"))
    return set(re.findall(r"OBJC_EXPORT\b[^;(]*?(\w+)\(", text))


def make_sdk(folder):
    """Library stubs, and a libc++ configuration that knows what each macOS release lacks."""
    darwin = require_fetched("darwin")
    folder.mkdir()
    # lld 19 does not know the arm64e.x1 architecture.
    system = (darwin / "libSystem.tbd").read_text().replace("arm64e.x1-", "arm64-")
    (folder / "libSystem.tbd").write_text(system)
    objc = sorted(declared_in_objc_headers(darwin / "include")) + OBJC_COMPILER_SUPPORT
    write_stub(folder / "libobjc.tbd", LIBOBJC, [f"_{name}" for name in objc])
    write_stub(folder / "libc++.tbd", "/usr/lib/libc++.1.dylib", [])
    settings = (LIBCXX / "__config_site").read_text().splitlines(keepends=True)
    (folder / "__config_site").write_text("".join(line for line in settings if "AVAILABILITY" not in line))


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    require_programs("clang++-19", "ld64.lld-19", "llvm-objdump-19", "llvm-nm-19")
    if not LIBCXX.exists():
        missing("libc++-19-dev is not installed")
    folder = tmp_path_factory.mktemp("macos")
    make_sdk(folder / "sdk")
    builtins = Path(run("clang++-19", "-print-resource-dir").strip()) / "include"
    includes = [folder / "sdk", LIBCXX, builtins, require_fetched("darwin/include")]
    includes.append(require_fetched("macos/include/python3.11"))
    build_in_place(
        folder,
        ["clang++-19", "-target", f"arm64-apple-macos{MACOS}"],
        ["-nostdinc", *(f"-isystem{path}" for path in includes)],
        ["-fuse-ld=lld", "-bundle", "-undefined", "dynamic_lookup", f"-L{folder / 'sdk'}"],
        _PYTHON_HOST_PLATFORM=f"macosx-{MACOS}-arm64",
        SETUPTOOLS_EXT_SUFFIX=SUFFIX,
    )
    return folder


def bundle(build, name):
    return build / "ane_train" / f"{name}{SUFFIX}"


def symbols(path, which):
    return set(run("llvm-nm-19", "--format=just-symbols", "--extern-only", which, path).split())


def link_strictly(build, name, output, libraries):
    """Python's own way to link, dynamic_lookup, would hide a symbol that nothing defines."""
    objects = [
        path for path in (build / "objects").rglob("*.o") if (path.parent.name == "ane") == (name == "_ane")
    ]
    macos = require_fetched("macos")
    run(
        *[
            "ld64.lld-19",
            "-arch",
            "arm64",
            "-platform_version",
            "macos",
            MACOS,
            MACOS,
            "-bundle",
            "-o",
            output,
        ],
        *["-bundle_loader", macos / "bin/python3.11", macos / "lib/libc++.1.dylib", f"-L{build / 'sdk'}"],
        *objects,
        *libraries,
    )


@pytest.mark.parametrize(("name", "libraries"), [("_native", set()), ("_ane", {LIBOBJC})])
def test_it_is_an_arm64_bundle_that_loads_only_system_libraries(build, name, libraries):
    header = run("llvm-objdump-19", "--macho", "--private-header", bundle(build, name))
    assert re.search(r"MH_MAGIC_64 +ARM64 .* BUNDLE ", header)
    loaded = run("llvm-objdump-19", "--macho", "--dylibs-used", bundle(build, name))
    assert set(re.findall(r"^\t(\S+)", loaded, re.MULTILINE)) == SYSTEM_LIBRARIES | libraries
    assert f"_PyInit_{name}" in symbols(bundle(build, name), "--defined-only")


@pytest.mark.parametrize("name", ["_native", "_ane"])
def test_every_symbol_resolves(build, name, tmp_path):
    link_strictly(build, name, tmp_path / "strict.so", ["-lSystem", "-lobjc"])
    assert f"_PyInit_{name}" in symbols(tmp_path / "strict.so", "--defined-only")


def test_the_strict_link_notices_a_missing_library(build, tmp_path):
    with pytest.raises(AssertionError, match=r"undefined symbol: _?(objc|sel|class|method|object)_"):
        link_strictly(build, "_ane", tmp_path / "strict.so", ["-lSystem"])


def test_the_core_has_gcd_accelerate_and_neon(build):
    core = bundle(build, "_native")
    assert {"_dispatch_queue_create", "_dispatch_async_f", "_dlopen"} <= symbols(core, "--undefined-only")
    assert b"/System/Library/Frameworks/Accelerate.framework/Accelerate\0" in core.read_bytes()
    assert b"cblas_sgemm" in core.read_bytes()
    (loops,) = (build / "objects").rglob("host/loops_baseline.o")
    code = run("llvm-objdump-19", "--disassemble", "--no-show-raw-insn", loops)
    for instruction in ("fcvtl", "fcvtn", "fmla", "fsqrt"):
        assert re.search(rf"\b{instruction}\b.*\.4s", code), instruction


def test_the_bridge_sends_messages_and_catches_exceptions(build):
    assert {"_objc_msgSend", "_objc_begin_catch"} <= symbols(bundle(build, "_ane"), "--undefined-only")
