import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
PACKAGES = ["pipestages", "estimators", "resnet", "bert", "ipu_compat"]
EXTRAS = {
    "bert": ["tokenizers>=0.12,<1", "scikit-learn", "scipy"],  # 1.0 gives no offsets, which SQuAD needs
    "compat": ['tf-keras; python_version >= "3.9"'],
    "hub": ['huggingface_hub; python_version >= "3.9"', 'safetensors; python_version >= "3.9"'],
    "plots": ["matplotlib", "tensorboard"],
}
EXTRAS["all"] = sorted({name for names in EXTRAS.values() for name in names})
EXTRAS["test"] = EXTRAS["all"] + ["pytest", "pytest-xdist", "hypothesis", "docstring_parser"]
EXTRAS["gpu"] = ['tensorflow[and-cuda]; sys_platform == "linux" and python_version >= "3.9"']  # several GB
EXTRAS["lint"] = ["ruff==0.17.8", "mypy==2.5.0", "import-linter", "types-PyYAML", "types-tqdm"]
EXTRAS["docs"] = ["mkdocs==1.6.1", "markdown==3.11.5"]
EXTRAS["peer"] = ["torch==2.13.0"]

setup(
    name="pipestages",
    version=re.findall(r'__version__ = "(.*)"', (ROOT / "pipestages/__init__.py").read_text())[0],
    description="Pipeline-parallel training for TensorFlow and Keras",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.6",
    packages=find_packages(include=PACKAGES + [name + ".*" for name in PACKAGES]) + ["pipestages.configs"],
    package_dir={"pipestages.configs": "configs"},
    package_data={"pipestages": ["py.typed"], "pipestages.configs": ["*.*", "*/*.*"], "resnet": ["data/*.*"]},
    install_requires=[
        "tensorflow>=1.15",
        "numpy",
        "pyyaml",
        "tqdm",
        "pillow",
        "typing_extensions",
        "wrapt",
        "networkx",
        "platformdirs",
        "psutil",
        'dataclasses; python_version < "3.7"',
        'importlib_metadata; python_version < "3.10"',
    ],
    extras_require=EXTRAS,
    entry_points={
        "console_scripts": ["pipestages = pipestages.cli.main:main"],
        "pipestages.models": ["resnet = resnet.model:MODEL", "bert = bert.model:MODEL"],
    },
)
