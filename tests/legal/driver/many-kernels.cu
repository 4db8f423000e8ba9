// A program uses each kernel of a large module, and looks each up again. A name must keep its handle.
//
// nvcc: -lcuda

#include <string>

#include "../../driver.cuh"

constexpr int KERNELS = 24;

std::string name(int index) { return "ramp" + std::to_string(index); }

int main() {
    std::string ptx = RAMP_PTX + std::string(1 << 18, ' ');
    for (int i = 0; i < KERNELS; i++) {
        std::string kernel = strstr(RAMP_PTX, ".visible");
        ptx += kernel.replace(kernel.find("ramp"), 4, name(i));
    }
    int *buffer = device_array<int>(50);
    CUmodule module;
    CUfunction first[KERNELS], again;
    CHECK(cuModuleLoadData(&module, ptx.c_str()));
    for (int i = 0; i < KERNELS; i++) {
        CHECK(cuModuleGetFunction(&first[i], module, name(i).c_str()));
        launch_ramp(first[i], 50, (CUdeviceptr)buffer, i);
        printf("%d\n", read_back(buffer + 49));
    }
    for (int i = 0; i < KERNELS; i++) {
        CHECK(cuModuleGetFunction(&again, module, name(i).c_str()));
        REQUIRE(again == first[i]);
    }
    CHECK(cuModuleUnload(module));
}
