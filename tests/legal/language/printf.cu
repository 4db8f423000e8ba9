// Device `printf` and `assert`, with strings in global, constant and local memory.

#include <assert.h>

#include "../../harness.cuh"

__constant__ char GREETING[] = "constant";

__global__ void speak(const char *global, int count) {
    char local[8] = "local";
    local[count] = '!';
    assert(global[count] == 'l');
    for (int i = 0; i < count; i++) printf("%d %c %f %s\n", i, local[i + 1], i / 3.0, global);
    printf("%c %s\n", GREETING[count], "literal");
}

int main() {
    speak<<<1, 1>>>(device_copy("global", 7), 5);
    finish();
}
