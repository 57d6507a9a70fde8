"""The U-Net of unet.py, written as for Graphcore's TensorFlow 2: four stages on four IPUs.

    python -m ipu_compat examples/unet_ipu.py FOLDER

unet.py describes FOLDER, and supplies the blocks, the data and the schedule of the learning rate.
"""

import argparse
from pathlib import Path

import keras
from tensorflow.python import ipu
from unet import MARGIN, RATE, TILE, convolutions, dice, down, levelled, read_folder, tiles, train, up


def pipelined_unet(filters: int = 8) -> keras.Model:
    picture = keras.Input((TILE + 2 * MARGIN, TILE + 2 * MARGIN, 1), name="picture")
    with keras.ipu.PipelineStage(0):
        x, skip1 = down(picture, filters, 16, "down1")
    with keras.ipu.PipelineStage(1):
        x, skip2 = down(x, 2 * filters, 4, "down2")
    with keras.ipu.PipelineStage(2):
        x = up(convolutions(x, 4 * filters, "bottom"), skip2, 2 * filters, "up2")
    with keras.ipu.PipelineStage(3):
        mask = keras.layers.Conv2D(1, 1, activation="sigmoid", name="up1_mask")(up(x, skip1, filters, "up1"))

    model = keras.Model(picture, mask)
    model.set_pipelining_options(
        gradient_accumulation_steps_per_replica=4, pipeline_schedule=ipu.pipelining_ops.PipelineSchedule.Interleaved
    )
    # A step is a micro-batch of two tiles, so a picture has 8. Adam does not mind that their gradients are summed.
    model.compile(keras.optimizers.Adam(RATE), "binary_crossentropy", steps_per_execution=8)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a U-Net in Graphcore's spelling to find cell nuclei.")
    parser.add_argument("folder", type=Path, help="holds images/X.png and masks/X.png")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    try:
        pictures, masks = read_folder(arguments.folder)
    except ValueError as error:
        parser.error(str(error))
    keras.utils.set_random_seed(0)
    split = len(pictures) - len(pictures) // 5

    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 4
    config.configure_ipu_system()
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = pipelined_unet()
        train(model, tiles(pictures[:split], MARGIN), tiles(masks[:split]), arguments.epochs)
        found = model.predict(levelled(tiles(pictures[split:], MARGIN)), batch_size=2, verbose=0) > 0.5
    print(f"Dice on {len(pictures) - split} held-out pictures: {dice(found, tiles(masks[split:])):.3f}")


if __name__ == "__main__":
    main()
