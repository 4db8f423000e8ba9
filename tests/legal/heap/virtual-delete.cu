// One kernel makes objects, and another deletes them through a virtual destructor.
//
// nvcc: -rdc=true
// without-ptx: checked: any

#include "../../harness.cuh"

struct Shape {
    __device__ virtual ~Shape() {}
    __device__ virtual int corners() const = 0;
};

struct Square : Shape {
    int side = 3;
    __device__ int corners() const override { return 4; }
};

__global__ void make(Shape **shapes) { shapes[threadIdx.x] = new Square; }

__global__ void count_and_delete(Shape **shapes, int *corners) {
    atomicAdd(corners, shapes[threadIdx.x]->corners());
    delete shapes[threadIdx.x];
}

int main() {
    Shape **shapes = device_array<Shape *>(64);
    int *corners = device_array<int>(1);
    for (int round = 0; round < 3; round++) {
        make<<<1, 64>>>(shapes);
        count_and_delete<<<1, 64>>>(shapes, corners);
    }
    finish();
    printf("%d\n", read_back(corners));
}
