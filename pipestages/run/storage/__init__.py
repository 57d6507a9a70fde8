"""What a run keeps on disk: its folder, checkpoints and history, and models in the Hugging Face layout."""
