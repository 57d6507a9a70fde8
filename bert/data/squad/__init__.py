"""SQuAD: its files, the windows cut from passages, decoding answers, and their scores."""
