// Two contexts take turns; one is destroyed with live buffers, and a third takes its place.
//
// nvcc: -lcuda

#include "../../driver.cuh"

struct Tenant {
    CUcontext context = new_context();
    CUfunction ramp = load_ramp();
    CUdeviceptr buffer;

    Tenant() { CHECK(cuMemAlloc(&buffer, 50 * sizeof(int))); }

    void take_turn(int base) {
        int last;
        CHECK(cuCtxSetCurrent(context));
        launch_ramp(ramp, 50, buffer, base);
        CHECK(cuMemcpyDtoH(&last, buffer + 49 * sizeof(int), sizeof last));
        printf("%d\n", last);
    }
};

int main() {
    Tenant first, second;
    first.take_turn(100);
    second.take_turn(200);
    CHECK(cuCtxDestroy(first.context));
    Tenant third;
    third.take_turn(300);
    second.take_turn(400);
    // A buffer may be freed while another context is current.
    CHECK(cuMemFree(third.buffer));
    second.take_turn(500);
}
