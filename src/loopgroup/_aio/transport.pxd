# It is compiled for its many small methods. Its class derives from a Python one, so it has no C type.
