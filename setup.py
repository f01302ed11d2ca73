"""Builds the native core."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup

ParallelCompile().install()

native = Pybind11Extension(
    "ane_train._native",
    sorted(["csrc/module.cpp", *glob("csrc/host/*.cpp"), *glob("csrc/emulator/*.cpp")]),
    depends=glob("csrc/**/*.h", recursive=True),
    include_dirs=["csrc"],
    cxx_std=17,
    extra_compile_args=["-O3", "-g0", "-Wall", "-Wextra"],
)

setup(ext_modules=[native], cmdclass={"build_ext": build_ext})
