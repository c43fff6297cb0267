cpdef send_once(sock, payload)
cpdef receive_once(sock, limit)
