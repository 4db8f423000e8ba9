// A kernel and the function it calls come from two pieces of PTX that the driver links.
//
// nvcc: -lcuda

#include "../../driver.cuh"

constexpr char CALLER_PTX[] = R"(
.version 7.0
.target sm_70
.address_size 64
.extern .func increment(.param .b64 place);
.visible .entry increment_last(.param .u64 values)
{
    .reg .b64 %rd<2>;
    .param .b64 argument;
    ld.param.u64 %rd0, [values];
    add.s64 %rd1, %rd0, 76;
    st.param.b64 [argument], %rd1;
    call.uni increment, (argument);
    ret;
}
)";

constexpr char CALLEE_PTX[] = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .func increment(.param .b64 place)
{
    .reg .b64 %place;
    ld.param.u64 %place, [place];
    red.add.u32 [%place], 1;
    ret;
}
)";

int main() {
    new_context();
    CUlinkState link;
    CHECK(cuLinkCreate(0, nullptr, nullptr, &link));
    for (const char *ptx : {CALLER_PTX, CALLEE_PTX, RAMP_PTX}) {
        CHECK(cuLinkAddData(link, CU_JIT_INPUT_PTX, (void *)ptx, strlen(ptx) + 1, "", 0, 0, 0));
    }
    void *image;
    size_t size;
    CUmodule module;
    CHECK(cuLinkComplete(link, &image, &size));
    CHECK(cuModuleLoadData(&module, image));
    CHECK(cuLinkDestroy(link));

    CUfunction ramp, increment_last;
    CUdeviceptr values;
    CHECK(cuModuleGetFunction(&ramp, module, "ramp"));
    CHECK(cuModuleGetFunction(&increment_last, module, "increment_last"));
    CHECK(cuMemAlloc(&values, 20 * sizeof(int)));
    launch_ramp(ramp, 20, values, 100);
    void *arguments[] = {&values};
    CHECK(cuLaunchKernel(increment_last, 1, 1, 1, 7, 1, 1, 0, nullptr, arguments, nullptr));
    int last;
    CHECK(cuMemcpyDtoH(&last, values + 19 * sizeof(int), sizeof last));
    printf("%d\n", last);
}
