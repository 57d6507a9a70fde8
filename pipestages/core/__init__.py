"""`pipeline()` and what it takes: the spec, options, queues and collectives, and the interface of a back end."""
