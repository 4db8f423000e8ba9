// Copies and memsets in two and three dimensions whose last row has no padding after it.
//
// checked: any

#include "../../harness.cuh"

int main() {
    constexpr size_t PITCH = 64, WIDTH = 40, HEIGHT = 5, DEPTH = 3;
    constexpr size_t PLANE = PITCH * (HEIGHT - 1) + WIDTH, VOLUME = PITCH * HEIGHT * DEPTH;
    char *plane = device_array<char>(PLANE), *volume = device_array<char>(VOLUME);
    char *noise = device_noise<char>(VOLUME);
    CHECK(cudaMemset2D(plane, PITCH, 7, WIDTH, HEIGHT));
    CHECK(cudaMemcpy2DAsync(plane + 1, PITCH, noise, WIDTH, WIDTH - 1, HEIGHT, cudaMemcpyDefault));
    print_digest("plane", plane, PLANE);

    cudaMemcpy3DParms corner = {};
    corner.srcPtr = make_cudaPitchedPtr(noise, PITCH, PITCH, HEIGHT);
    corner.dstPtr = make_cudaPitchedPtr(volume, PITCH, PITCH, HEIGHT);
    corner.dstPos = make_cudaPos(PITCH - 10, HEIGHT - 2, DEPTH - 2);
    corner.extent = make_cudaExtent(10, 2, 2);
    corner.kind = cudaMemcpyDeviceToDevice;
    CHECK(cudaMemset3D(corner.dstPtr, 9, make_cudaExtent(WIDTH, HEIGHT, DEPTH)));
    CHECK(cudaMemcpy3D(&corner));
    CHECK(cudaMemcpyPeer(volume, 0, plane + PLANE - 8, 0, 8));
    print_digest("volume", volume, VOLUME);

    cudaArray_t array;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<char>();
    CHECK(cudaMallocArray(&array, &format, WIDTH, HEIGHT));
    CHECK(cudaMemcpy2DToArray(array, 0, 0, noise, WIDTH, WIDTH, HEIGHT, cudaMemcpyDefault));
    CHECK(cudaMemcpy2DFromArray(plane, PITCH, array, 0, 0, WIDTH, HEIGHT, cudaMemcpyDefault));
    print_digest("through an array", plane, PLANE);
}
