/* Accepting a TCP connection and making it ready, with the GIL released once. */
#include "addresses.h"

/* As in contract.py. */
PyObject *accept_tcp(int listener, LastAddress *last_local, LastAddress *last_remote);
