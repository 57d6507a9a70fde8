"""A Keras U-Net in four pipeline stages, which finds cell nuclei.

    python examples/unet.py FOLDER

FOLDER holds grey 256 x 256 pictures `images/X.png` and their masks `masks/X.png`. The last fifth, by name, is held out.
The figures in docs/keras.md are for 100 pictures of the 2018 Data Science Bowl (BBBC038v1, CC0), by the Carpenter
lab at the Broad Institute (Caicedo et al., Nature Methods, 2019), with masks corrected by Konstantin Lopuhin and
contributors.
"""

import argparse
from pathlib import Path
from typing import Any, Tuple

import numpy as np

from pipestages.compose.keras import PipelinedModel
from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1, tf

if IS_TF1:
    keras = tf.keras
else:
    import keras  # type: ignore[no-redef]

# The convolutions do not pad, so a tile of the mask needs a margin of picture around it.
SIZE, TILE, MARGIN = 256, 64, 20
RATE = 3e-3
STAGES = {"down1": 0, "down2": 1, "bottom": 2, "up2": 2, "up1": 3}


def convolutions(x: Any, filters: int, block: str) -> Any:
    for name in (f"{block}_conv1", f"{block}_conv2"):
        x = keras.layers.Conv2D(filters, 3, activation="relu", kernel_initializer="he_normal", name=name)(x)
    return x


def down(x: Any, filters: int, crop: int, block: str) -> Tuple[Any, Any]:
    """The crop belongs to this block, so only the part of the skip that will be used leaves the stage."""
    x = convolutions(x, filters, block)
    return keras.layers.MaxPool2D(name=f"{block}_pool")(x), keras.layers.Cropping2D(crop, name=f"{block}_crop")(x)


def up(x: Any, skip: Any, filters: int, block: str) -> Any:
    x = keras.layers.Conv2DTranspose(filters, 2, strides=2, name=f"{block}_grow")(x)
    return convolutions(keras.layers.Concatenate(name=f"{block}_join")([x, skip]), filters, block)


def pipelined_unet(filters: int = 8) -> PipelinedModel:
    picture = keras.Input((TILE + 2 * MARGIN, TILE + 2 * MARGIN, 1), name="picture")
    x, skip1 = down(picture, filters, 16, "down1")
    x, skip2 = down(x, 2 * filters, 4, "down2")
    x = up(convolutions(x, 4 * filters, "bottom"), skip2, 2 * filters, "up2")
    mask = keras.layers.Conv2D(1, 1, activation="sigmoid", name="up1_mask")(up(x, skip1, filters, "up1"))

    model = PipelinedModel(keras.Model(picture, mask))
    entries = model.get_pipeline_stage_assignment()
    for entry in entries:
        entry.pipeline_stage = STAGES[entry.layer.name.split("_")[0]]
    model.set_pipeline_stage_assignment(entries)
    model.set_pipelining_options(gradient_accumulation_steps_per_replica=4, pipeline_schedule="Interleaved")
    model.compile(keras.optimizers.Adam(RATE), "binary_crossentropy")
    return model


def read_folder(folder: Path) -> Tuple[np.ndarray, np.ndarray]:
    """The pictures and their masks."""
    names = sorted(path.name for path in (folder / "images").glob("*.png"))
    if len(names) < 5:
        raise UserError(f"{folder / 'images'} must hold at least 5 PNG files, but has {len(names)}.")
    with tf.Graph().as_default(), tf.Session() as session:
        content = tf.placeholder(tf.string, [])
        decoded = tf.image.decode_png(content, channels=1)

        def read(path: Path) -> np.ndarray:
            try:
                pixels = session.run(decoded, {content: path.read_bytes()})
            except (OSError, tf.errors.InvalidArgumentError):
                raise UserError(f"{path} is missing, or is not a PNG file.") from None
            if pixels.shape[:2] != (SIZE, SIZE):
                raise UserError(f"{path} must be {SIZE} x {SIZE} pixels, not {pixels.shape[1]} x {pixels.shape[0]}.")
            return pixels.astype("float32")

        pictures, masks = (np.stack([read(folder / part / name) for name in names]) for part in ("images", "masks"))
    return pictures, (masks > 0).astype("float32")


def tiles(pictures: np.ndarray, margin: int = 0) -> np.ndarray:
    padded = np.pad(pictures, [(0, 0), (margin, margin), (margin, margin), (0, 0)], "reflect")
    starts, side = range(0, SIZE, TILE), TILE + 2 * margin
    return np.concatenate([padded[:, top : top + side, left : left + side] for top in starts for left in starts])


def levelled(pictures: np.ndarray) -> np.ndarray:
    """The logarithm of each tile's brightness against its own background, since exposure and lighting vary."""
    logarithms = np.log(pictures + 10)
    return 2 * (logarithms - np.percentile(logarithms, 20, axis=(1, 2), keepdims=True))


def relit(pictures: np.ndarray) -> np.ndarray:
    """The tiles under another exposure, a quarter of them behind a haze."""
    gain, haze, chance = np.random.rand(3, len(pictures), 1, 1, 1).astype("float32")
    return pictures * (0.7 + 0.6 * gain) + 60 * haze * (chance < 0.25)


def train(model: PipelinedModel, pictures: np.ndarray, masks: np.ndarray, epochs: int) -> None:
    slowing = keras.callbacks.LearningRateScheduler(lambda epoch: RATE * (1 - epoch / epochs) ** 1.5)
    for epoch in range(epochs):
        x = levelled(relit(pictures))
        log = model.fit(x, masks, batch_size=2, epochs=epoch + 1, initial_epoch=epoch, verbose=0, callbacks=[slowing])
        print(f"Epoch {epoch + 1}/{epochs}: loss {log.history['loss'][0]:.4f}", flush=True)


def dice(found: np.ndarray, masks: np.ndarray) -> float:
    """Over all pixels together."""
    return float(2 * (found * masks).sum() / max(found.sum() + masks.sum(), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a pipelined U-Net to find cell nuclei.")
    parser.add_argument("folder", type=Path, help="holds images/X.png and masks/X.png")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    try:
        pictures, masks = read_folder(arguments.folder)
    except UserError as error:
        parser.error(str(error))
    np.random.seed(0)
    (tf.set_random_seed if IS_TF1 else keras.utils.set_random_seed)(0)
    split = len(pictures) - len(pictures) // 5
    model = pipelined_unet()
    train(model, tiles(pictures[:split], MARGIN), tiles(masks[:split]), arguments.epochs)
    found = model.predict(levelled(tiles(pictures[split:], MARGIN)), batch_size=4) > 0.5
    print(f"Dice on {len(pictures) - split} held-out pictures: {dice(found, tiles(masks[split:])):.3f}")


if __name__ == "__main__":
    main()
