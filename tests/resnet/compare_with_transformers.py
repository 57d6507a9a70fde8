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
    """Squares of 256 pixels, whose middle 224 both sides can take without resampling."""
    return [image[80:336, left : left + 256] for image in load_sample_images().images for left in (0, 190, 380)]


def their_logits(model, squares):
    pixels = (np.stack(squares)[:, 16:240, 16:240] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    network = transformers.ResNetForImageClassification.from_pretrained(model).eval()
    with torch.no_grad():
        return network(torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)).logits.numpy()


def our_logits(model, squares, folder):
    for index, square in enumerate(squares):
        Image.fromarray(square).save(folder / f"{index}.png")
    command = [sys.executable, "-m", "pipestages", "predict", "resnet50-pretrained", "--output", str(folder / "run")]
    for setting in (f"init_checkpoint={model}", f"predict_file={folder}", "micro_batch_size=2"):
        command += ["--set", setting]
    subprocess.run(command, check=True)
    return np.load(folder / "run" / "predictions.npz")["logits"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50", help="a ResNet-50, by name or folder")
    model, squares = parser.parse_args().model, photographs()
    with tempfile.TemporaryDirectory() as folder:
        difference = np.abs(our_logits(model, squares, Path(folder)) - their_logits(model, squares)).max()
    print(f"Largest difference in the logits of {len(squares)} photographs: {difference:.1e} (limit {TOLERANCE:.0e})")
    return 0 if difference < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
