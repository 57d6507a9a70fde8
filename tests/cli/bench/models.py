"""A model that can be checked but not built, so that listing its runs needs no TensorFlow."""

from pipestages.run import Key, Model, values


class Paper(Model):
    keys = (
        Key("width", values.integer(1), 8),
        Key("cuts", values.list_of(values.integer()), []),
        Key("speeds", values.list_of(values.number()), [100.0]),
        Key("fate", values.text),
    )

    def __init__(self, config):
        super().__init__(config)
        if config["fate"] == "bug":
            raise KeyError("oops")

    def program(self, mode, learning_rate):
        raise NotImplementedError

    train_data = learning_rate = program
