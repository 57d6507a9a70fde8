"""Checks the pipelined logits of a Hugging Face ResNet against those of the transformers library.

    python -m tests.resnet.compare_with_transformers [MODEL]

It is no part of the default tests, because it downloads the model and needs torch and transformers.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

TOLERANCE = 1e-3


def photographs():
    """Parts of several shapes, which each side prepares in its own way."""
    boxes = [(0, 0, 640, 427), (100, 0, 433, 427), (190, 80, 390, 231)]
    return [Image.fromarray(image).crop(box) for image in load_sample_images().images for box in boxes]


def their_logits(model, pictures):
    pixels = transformers.ConvNextImageProcessorPil.from_pretrained(model)(pictures, return_tensors="pt")
    network = transformers.ResNetForImageClassification.from_pretrained(model).eval()
    with torch.no_grad():
        return network(**pixels).logits.numpy()


def our_logits(model, pictures, folder):
    for index, picture in enumerate(pictures):
        picture.save(folder / f"{index}.png")
    command = [sys.executable, "-m", "pipestages", "predict", "resnet50-pretrained", "--output", str(folder / "run")]
    for setting in (f"init_checkpoint={model}", f"predict_file={folder}", "micro_batch_size=2"):
        command += ["--set", setting]
    subprocess.run(command, check=True)
    return np.load(folder / "run" / "predictions.npz")["logits"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50", help="a ResNet-50, by name or folder")
    model, pictures = parser.parse_args().model, photographs()
    with tempfile.TemporaryDirectory() as folder:
        difference = np.abs(our_logits(model, pictures, Path(folder)) - their_logits(model, pictures)).max()
    print(f"Largest difference in the logits of {len(pictures)} photographs: {difference:.1e} (limit {TOLERANCE:.0e})")
    return 0 if difference < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
