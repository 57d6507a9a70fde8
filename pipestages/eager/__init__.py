"""The eager door: a pipelined step that is called on a batch, and works on the caller's own variables.

A `Task` says what one micro-batch does. `Programs` traces it as `tf.function` would, has the engine compile it, and
calls the result as a function. `PipelinedStep` and the Keras door each only describe a task.
"""
