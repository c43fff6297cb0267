"""The compiled parts. Each is optional: without a compiler, the Python source runs as it is."""

import sys

from setuptools import Extension, setup

extensions = []
if sys.platform == "linux":
    extensions.append(
        Extension(
            "loopgroup._selectors._epoll", ["src/loopgroup/_selectors/_epoll.c"], optional=True
        )
    )

setup(ext_modules=extensions)
