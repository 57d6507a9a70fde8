"""Whether the limits that only an IPU has are enforced."""

FLAG = "--no-hardware-limits"
WAY_OUT = f"Only an IPU has this limit: {FLAG}, or install(hardware_limits=False), lifts it."

enforced = True  # `install` sets it
