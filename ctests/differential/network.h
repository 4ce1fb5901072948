/* The tester's network namespace, and the kernel's own view of the sockets in it. */
#pragma once

#include <stdbool.h>

/* How much of its peer's ending a socket has seen. This only ever rises. */
enum ending { OPEN, GOT_FIN, CLOSED };

typedef struct {
    enum ending ending;
    bool is_sending; /* It has bytes or a FIN that the peer has not acknowledged. */
    unsigned data_segments_in, data_segments_out;
    long bytes_given; /* The bytes that it has sent, and those that it has yet to send. */
} kernel_socket;

/* Moves this process to a new namespace, in which loopback TCP delivers all that fits at once. */
void enter_network(void);
/* Sets the buffers of later connections: large enough for any program's writes, or about as Linux has them. */
void choose_buffers(bool are_small);
/* Asks sock_diag, which neither rsock nor the socket's holder can notice. */
kernel_socket inspect_socket(int port, int peer_port);
