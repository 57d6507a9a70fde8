model: tests.run.toy:Toy
