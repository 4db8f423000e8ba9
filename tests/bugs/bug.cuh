// The `main` of each bug program. With the argument `fixed`, the program is its own correct twin.

#pragma once

#include "../harness.cuh"

void run(bool bug);

inline const char *first_argument;

int main(int argc, char **argv) {
    first_argument = argc > 1 ? argv[1] : "";
    run(strcmp(argv[argc - 1], "fixed") != 0);
    finish();
}

// The row of `table` that the first argument names.
template <class Row, size_t ROWS> const Row &chosen(const Row (&table)[ROWS]) {
    for (const Row &row : table) {
        if (strcmp(row.name, first_argument) == 0) return row;
    }
    fputs("the first argument must be one of:\n", stderr);
    for (const Row &row : table) fprintf(stderr, "  %s\n", row.name);
    exit(1);
}

// Allocates and frees `count` buffers, to push an earlier free out of any short memory.
inline void churn(int count, size_t size) {
    for (int i = 0; i < count; i++) {
        void *buffer;
        CHECK(cudaMalloc(&buffer, size));
        CHECK(cudaFree(buffer));
    }
}
