"""What only segmentation needs. `gan_common.data` and `gan_common.evaluation` give its public names."""
