// A store leaves a buffer that has direct neighbours, by each way that a kernel may know it.
//
// each: argument view wide loaded
// finding: out-of-bounds write of 1 byte
// at: bug
// says: 0 bytes after a 1024-byte allocation
//
// case: one-of-300000
// args: many
// extra-seconds: 30
// finding: out-of-bounds write of 1 byte
// says: 0 bytes after a 1024-byte allocation

#include "tagged.cuh"

template <class Index, bool LOADED> __global__ void mark(char *buffer, char **slot, Index index) {
    (LOADED ? *slot : buffer)[index] = 1; // <- bug
}

void run(bool bug) {
    auto is = [](const char *name) { return strcmp(first_argument, name) == 0; };
    char *buffer = late_buffer(1024, is("many") ? 300'000 : 600);
    char **slot = device_copy(&buffer, 1);
    if (is("argument")) mark<int, false><<<1, 1>>>(buffer, slot, 1023 + bug);
    if (is("view")) mark<int, false><<<1, 1>>>(buffer + 1000, slot, 23 + bug);
    if (is("wide")) mark<long, false><<<1, 1>>>(buffer, slot, 1023 + bug);
    if (is("loaded") || is("many")) mark<int, true><<<1, 1>>>(nullptr, slot, 1023 + bug);
}
