// Children forked before and after CUDA starts, and a process that replaces itself.

#include <sys/wait.h>
#include <unistd.h>

#include "../../harness.cuh"

__global__ void square(int *values) { values[threadIdx.x] *= values[threadIdx.x]; }

void compute(const char *who) {
    int *values = device_noise<int>(100);
    square<<<1, 100>>>(values);
    print_digest(who, values, 100);
    fflush(stdout);
}

template <class Work> void in_child(Work work) {
    pid_t child = fork();
    if (child == 0) {
        work();
        exit(0);
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        compute(argv[1]);
        return 0;
    }
    in_child([] { compute("early child"); });
    compute("parent");
    int *kept = device_noise<int>(100);
    in_child([] { _exit(0); });
    in_child([] { _exit(system("true")); });
    square<<<1, 100>>>(kept);
    print_digest("kept", kept, 100);
    fflush(stdout);
    CHECK(execl(argv[0], argv[0], "replacement", nullptr));
}
