// Virtual calls and function pointers, on objects that one kernel builds and another uses.

#include <new>

#include "../../harness.cuh"

struct Shape {
    __device__ virtual void measure(float *area) const = 0;
};

struct Square : Shape {
    float side;
    __device__ Square(float side) : side(side) {}
    __device__ void measure(float *area) const override { *area = side * side; }
};

struct Circle : Shape {
    const float *radius;
    __device__ Circle(const float *radius) : radius(radius) {}
    __device__ void measure(float *area) const override { *area = 3.14f * *radius * *radius; }
};

__device__ void negate(float *value) { *value = -*value; }
__device__ void invert(float *value) { *value = 1 / *value; }
__device__ void (*FINISHERS[2])(float *) = {negate, invert};

__global__ void build(Shape **shapes, char *arena, const float *sizes) {
    int i = threadIdx.x;
    if (i % 3) shapes[i] = new (arena + 16 * i) Square(sizes[i]);
    else shapes[i] = new (arena + 16 * i) Circle(sizes + i);
}

__global__ void measure_all(Shape **shapes, float *areas) {
    float area;
    shapes[threadIdx.x]->measure(&area);
    areas[threadIdx.x] = area;
    FINISHERS[threadIdx.x % 2](&areas[threadIdx.x]);
}

int main() {
    Shape **shapes = device_array<Shape *>(50);
    float *areas = device_array<float>(50);
    build<<<1, 50>>>(shapes, device_array<char>(16 * 50), device_noise<float>(50));
    measure_all<<<1, 50>>>(shapes, areas);
    print_digest("areas", areas, 50);
}
