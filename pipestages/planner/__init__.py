"""The planner: what each layer costs (`costs`), the fastest cuts and schedule for that (`search`), and a picture."""
