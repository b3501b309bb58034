"""One file or folder for each framework whose cache is kept in our store."""
