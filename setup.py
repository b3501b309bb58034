"""Puts kernelcache.pth at the top of each wheel, editable or not, which pyproject.toml cannot."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    def run(self):
        super().run()
        installed = self.get_finalized_command("install").install_lib
        top = installed if self.editable_mode else self.build_lib
        self.copy_file("kernelcache/run/startup/kernelcache.pth", f"{top}/kernelcache.pth")


setup(cmdclass={"build_py": BuildWithPth})
