"""How processes find each other and talk: messages, shared memory, sockets and keys."""
