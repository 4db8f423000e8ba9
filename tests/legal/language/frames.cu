// Local structs, arrays and `alloca`, passed down by pointer and by value through many calls.
//
// case: debug
// nvcc: -G

#include <alloca.h>
#include <stddef.h>

#include "../../harness.cuh"

struct Record {
    char tag[3];
    int scores[5];
    double weight;
};

// Gets from a field back to its struct.
__device__ __noinline__ double weigh(const int *scores, int pick) {
    const Record *record = (const Record *)((const char *)scores - offsetof(Record, scores));
    return record->weight * scores[pick % 5] + record->tag[pick % 3];
}

__device__ __noinline__ Record rotated(Record record, int by) {
    Record result = record;
    for (int i = 0; i < 5; i++) result.scores[(i + by) % 5] = record.scores[i];
    return result;
}

__device__ __noinline__ int *advance(int *cursor, const int *end) {
    return cursor + 1 == end ? nullptr : cursor + 1;
}

__device__ __noinline__ int sum_of_squares(int count) {
    int *squares = (int *)alloca(count * sizeof(int)), sum = 0;
    for (int i = 0; i < count; i++) squares[i] = i * i;
    for (int *cursor = squares; cursor; cursor = advance(cursor, squares + count)) sum += *cursor;
    return sum;
}

__global__ void churn_frames(const int *in, double *out) {
    Record record = {{1, 2, 3}, {in[0], in[1], in[2], in[3], in[threadIdx.x]}, 0.5};
    double total = 0;
    // The kernel's own frame outlives any number of calls.
    for (int call = 0; call < 600; call++) {
        record = rotated(record, call);
        total += weigh(record.scores, call) + sum_of_squares(1 + (call + threadIdx.x) % 7);
    }
    // The compiler may give these two the same place in the frame.
    if (threadIdx.x % 2) {
        int few[3];
        for (int i = 0; i < 3; i++) few[i] = in[i];
        total += *advance(few + in[4] % 2, few + 3);
    } else {
        int many[20];
        for (int i = 0; i < 20; i++) many[i] = in[i];
        total += *advance(many + 18, many + 20);
    }
    out[threadIdx.x] = total;
}

int main() {
    double *out = device_array<double>(40);
    churn_frames<<<1, 40>>>(device_noise<int>(40), out);
    print_digest("out", out, 40);
}
