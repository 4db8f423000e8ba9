// A string's terminator is stored one byte past the end.
//
// finding: out-of-bounds write of 1 byte in global memory
// at: bug
// says: 0 bytes after a 1001-byte allocation
// says: terminate(char*, int)
// says: run(bool)

#include "../bug.cuh"

__global__ void terminate(char *text, int length) {
    text[length] = 0; // <- bug
}

void run(bool bug) { terminate<<<1, 1>>>(device_array<char>(bug ? 1001 : 1002), 1001); }
