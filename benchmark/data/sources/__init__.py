"""One module for each data set, with the layouts it comes in."""
