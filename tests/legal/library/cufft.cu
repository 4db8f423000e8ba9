// A transform of prime sizes by cuFFT, which loads PTX and is particular about the result.
//
// checked: none

#include <dlfcn.h>

#include "../../harness.cuh"

int main() {
    void *library = dlopen("libcufft.so.12", RTLD_NOW);
    if (!library) skip("cuFFT is not installed");
    constexpr int REAL_TO_COMPLEX = 0x2a, ROWS = 37, COLUMNS = 53;
    constexpr int OUTPUTS = ROWS * (COLUMNS / 2 + 1);
    auto make_plan = (int (*)(int *, int, int, int))dlsym(library, "cufftPlan2d");
    auto transform = (int (*)(int, float *, float2 *))dlsym(library, "cufftExecR2C");
    float *in = device_noise<float>(ROWS * COLUMNS);
    float2 *out = device_array<float2>(OUTPUTS);
    int plan;
    CHECK(make_plan(&plan, ROWS, COLUMNS, REAL_TO_COMPLEX));
    CHECK(transform(plan, in, out));
    print_digest("spectrum", out, OUTPUTS);
}
