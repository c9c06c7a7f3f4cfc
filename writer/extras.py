"""The libraries of each optional feature, for the errors that say what to install."""

from __future__ import annotations

import shlex

# As in pyproject.toml. Gatherless is on no package index, so an error cannot name its extras.
EXTRAS = {
    "text": ("rapidfuzz>=3.9", "sacrebleu>=2.6,<3"),
    "math": ("math-verify>=0.9",),
    "detection": ("hotcoco>=1.3",),
    "tensorboard": ("tensorboard>=2.18",),
    "mlflow": ("mlflow-skinny>=3",),
    "wandb": ("wandb>=0.21",),
    "cloud": ("boto3>=1.28.57", "obstore>=0.12"),
    "ray": ("ray>=2.40",),
    "report": (
        "pillow>=10.3",
        "prometheus-client>=0.20",
        "starlette>=0.40",
        "uvicorn>=0.30",
        "vl-convert-python>=1.7",
    ),
}


def install_command(extra: str) -> str:
    return f"pip install {shlex.join(EXTRAS[extra])}"
