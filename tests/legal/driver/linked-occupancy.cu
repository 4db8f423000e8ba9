// A small kernel that calls into another unit of a link fits as many blocks as without gpusafe, also
// if its PTX is old, or the function has an `alloca`.
//
// nvcc: -lcuda
// each: old alloca

#include <string>

#include "../../driver.cuh"

constexpr char CALLER[] = R"(
.extern .func increment(.param .b64 place);
.visible .entry count(.param .u64 total)
{
    .reg .b64 %total;
    .param .b64 argument;
    ld.param.u64 %total, [total];
    st.param.b64 [argument], %total;
    call.uni increment, (argument);
    ret;
}
)";

constexpr char CALLEE[] = R"(
.visible .func increment(.param .b64 place)
{
    .reg .b32 %step;
    .reg .b64 %place, %slot;
    ld.param.u64 %place, [place];
    mov.u32 %step, 1;
    // more
    red.add.u32 [%place], %step;
    ret;
}
)";

constexpr char THROUGH_ALLOCA[] = R"(
    alloca.u64 %slot, 16, 16;
    st.local.u32 [%slot], %step;
    cvta.local.u64 %slot, %slot;
    ld.volatile.u32 %step, [%slot];
)";

int main(int, char **argv) {
    int *total = device_array<int>(1), per_processor;
    std::string callee = CALLEE;
    if (strcmp(argv[1], "alloca") == 0) callee.replace(callee.find("// more"), 7, THROUGH_ALLOCA);
    CUlinkState link;
    CHECK(cuLinkCreate(0, nullptr, nullptr, &link));
    for (std::string code : {std::string(CALLER), callee}) {
        code.insert(0, ".version 7.8\n.target sm_90\n.address_size 64\n");
        CHECK(cuLinkAddData(link, CU_JIT_INPUT_PTX, (void *)code.c_str(), code.size() + 1, "", 0, 0, 0));
    }
    void *image, *arguments[] = {&total};
    size_t size;
    CUmodule module;
    CUfunction count;
    CHECK(cuLinkComplete(link, &image, &size));
    CHECK(cuModuleLoadData(&module, image));
    CHECK(cuModuleGetFunction(&count, module, "count"));
    CHECK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&per_processor, count, 256, 0));
    CHECK(cuLaunchKernel(count, per_processor, 1, 1, 256, 1, 1, 0, nullptr, arguments, nullptr));
    printf("%d threads\n", read_back(total));
}
