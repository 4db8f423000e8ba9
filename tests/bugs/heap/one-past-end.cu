// A store lands one byte past an in-kernel `malloc`.
//
// finding: out-of-bounds write of 1 byte in heap memory
// at: bug
// says: 0 bytes after a 13-byte allocation

#include "../bug.cuh"

__global__ void make_text(char **out, int size) {
    char *text = *out = (char *)malloc(size);
    text[13] = 0; // <- bug
}

void run(bool bug) { make_text<<<1, 1>>>(device_array<char *>(1), bug ? 13 : 14); }
