"""What only translation and autoencoders need. `gan_common.data` and `gan_common.evaluation` give its public names."""
