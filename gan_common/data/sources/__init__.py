"""Finding images, labels and splits in the folders, archives and tables that people have. A reader can skip it."""
