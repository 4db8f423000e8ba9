// Textures on linear and pitched buffers of odd sizes, fetched beyond their edges too.
//
// checked: some

#include "../../harness.cuh"

__global__ void sample(cudaTextureObject_t line, cudaTextureObject_t plane, int count, float *out) {
    int back = threadIdx.x;
    out[back] = tex1Dfetch<float>(line, count + 2 - back);
    out[back] += tex2D<float>(plane, 40 - back, 9 - back);
}

cudaTextureObject_t texture_of(const cudaResourceDesc &resource) {
    cudaTextureDesc settings = {};
    settings.addressMode[0] = settings.addressMode[1] = cudaAddressModeClamp;
    cudaTextureObject_t texture;
    CHECK(cudaCreateTextureObject(&texture, &resource, &settings, nullptr));
    return texture;
}

int main() {
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    float *image, *out = device_array<float>(32);
    size_t pitch, row = 37 * sizeof(float);
    CHECK(cudaMallocPitch(&image, &pitch, row, 7));
    CHECK(cudaMemcpy2D(image, pitch, device_noise<float>(37 * 7), row, row, 7, cudaMemcpyDefault));
    cudaResourceDesc plane = {cudaResourceTypePitch2D}, line = {cudaResourceTypeLinear};
    plane.res.pitch2D = {image, format, 37, 7, pitch};
    for (int count : {33, 1001, 600'001}) {
        line.res.linear = {device_noise<float>(count), format, count * sizeof(float)};
        sample<<<1, 32>>>(texture_of(line), texture_of(plane), count, out);
        print_digest("samples", out, 32);
    }
}
