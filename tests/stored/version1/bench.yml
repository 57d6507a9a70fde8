toy: {config: toy.yml}
