// A child process opens its parent's buffers by IPC handles, and writes to their last bytes.

#include <sys/wait.h>
#include <unistd.h>

#include "../../harness.cuh"

constexpr int COUNTS[] = {250, 700'001};

__global__ void bump_ends(int *values, int count) {
    values[0] += 1;
    values[count - 1] += 2;
}

void guest(int from_parent) {
    for (int count : COUNTS) {
        cudaIpcMemHandle_t handle;
        int *values;
        REQUIRE(read(from_parent, &handle, sizeof handle) == sizeof handle);
        CHECK(cudaIpcOpenMemHandle((void **)&values, handle, cudaIpcMemLazyEnablePeerAccess));
        bump_ends<<<1, 1>>>(values, count);
        printf("the child sees %d\n", read_back(values + count - 1));
        CHECK(cudaIpcCloseMemHandle(values));
    }
}

int main() {
    int ends[2], *buffers[2], status;
    REQUIRE(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        close(ends[1]);
        guest(ends[0]);
        return 0;
    }
    for (int i = 0; i < 2; i++) {
        cudaIpcMemHandle_t handle;
        buffers[i] = device_noise<int>(COUNTS[i]);
        CHECK(cudaIpcGetMemHandle(&handle, buffers[i]));
        REQUIRE(write(ends[1], &handle, sizeof handle) == sizeof handle);
    }
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    for (int i = 0; i < 2; i++) {
        bump_ends<<<1, 1>>>(buffers[i], COUNTS[i]);
        print_digest("shared", buffers[i], COUNTS[i]);
        CHECK(cudaFree(buffers[i]));
    }
}
