// What the program and the stand-in agree on, in the layouts of CUDA's driver API.

#pragma once

#include <stddef.h>
#include <stdint.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, PEER_ACCESS_UNSUPPORTED = 217 };
enum { NOT_READY = 600, ILLEGAL_ADDRESS = 700, ALREADY_ENABLED = 704, NOT_ENABLED = 705, CAPTURE_UNSUPPORTED = 900 };
enum { CAPTURE_INVALIDATED = 901 };
enum { CAPACITY = 1 << 30 };
enum { HOST = 1, DEVICE = 2, UNIFIED = 4 };
enum { MEMCPY_NODE = 1, MEMSET_NODE = 2, GRAPH_NODE = 4 };

typedef uint64_t Address, Context;
typedef struct Stream *Stream;
typedef struct Graph *Graph;
typedef struct Node *Node;

typedef struct { int kind, device, flags; } Access;
typedef struct { char bytes[64]; } IpcHandle;

typedef struct { size_t x, y; int type; Address host, device, array; size_t pitch; } Side2d;
typedef struct { Side2d from, to; size_t width, height; } Copy2d;

typedef struct { size_t x, y, z, level; int type; Address host, device, array; Context context; size_t pitch, height; } Side;
typedef struct { Side from, to; size_t width, height, depth; } Copy;

typedef struct { int is_pointer; Address address; size_t row, layer; int hint[2]; } BatchSide;
typedef struct { BatchSide from, to; size_t width, height, depth; int order, flags; } BatchCopy;

typedef struct { Address to; size_t pitch; unsigned value, element; size_t width, height; } Memset;
typedef struct { int kind, reserved[3], flags, padding; Context context; Copy copy; char rest[24]; } CopyNodeParams;

// Beyond CUDA's API:

// What a kernel of the current context would read at `address`, or the negated error.
int driver_load(Address address);
// While a GPU is busy, a kernel runs on it that only the host can end.
void driver_set_busy(int device, int is_busy);
// How many threads are waiting for a busy GPU, and how many user objects are alive.
int driver_waiters(void), driver_user_objects(void);
