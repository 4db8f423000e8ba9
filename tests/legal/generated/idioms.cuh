// Ways in which correct code reaches an array, and the kernels that use them.
//
// An idiom is made on the host, for an `Operand`. On the device, `idiom[i]` is that operand's word `i`.

#pragma once

#include "../../harness.cuh"
#include "landmarks.cuh"

struct Operand {
    Word *first;
    int count;
    // A pointer into another buffer that lives as long, and one whose buffer may be gone.
    Word *other, *stale;
};

struct Plain {
    Word *first;
    Plain(Operand operand, Random &) : first(operand.first) {}
    __device__ Word &operator[](int i) const { return first[i]; }
};

struct FromEnd {
    Word *end;
    int count;
    FromEnd(Operand operand, Random &) : end(operand.first + operand.count), count(operand.count) {}
    __device__ Word &operator[](int i) const { return *(end - (count - i)); }
};

// The array's indexes start at `origin`.
template <class Index> struct Biased {
    Word *biased;
    Index origin;
    Biased(Operand operand, Random &random) {
        Index near = random.below(4000), far = random.next() >> (sizeof(Index) == 8 ? 28 : 36);
        origin = random.one_of<Index>({1, -1, operand.count, near, -near, near * 100, far, -far});
        if (random.one_in(2)) origin = landmarks.distance_to<Index>(operand.first, random);
        biased = operand.first - origin;
    }
    __device__ Word &operator[](int i) const { return biased[origin + i]; }
};

// Rows and columns count from 1.
struct Matrix {
    Word *biased;
    int width;
    Matrix(Operand operand, Random &random) : width(1 + random.below(operand.count)) {
        biased = operand.first - width - 1;
    }
    __device__ Word &operator[](int i) const { return biased[(i / width + 1) * width + i % width + 1]; }
};

// The index is the difference of two counters that wrap.
struct Wrapping {
    Word *first;
    unsigned head, tail;
    Wrapping(Operand operand, Random &random) : first(operand.first) {
        head = tail = 0u - random.below(operand.count);
    }
    __device__ Word &operator[](int i) const { return first[head + i - tail]; }
};

struct Distance {
    Word *other;
    long words;
    Distance(Operand operand, Random &) : other(operand.other), words(operand.first - operand.other) {}
    __device__ Word &operator[](int i) const { return other[words + i]; }
};

struct Xor {
    uintptr_t other, link;
    Xor(Operand operand, Random &) : other(uintptr_t(operand.other)), link(other ^ uintptr_t(operand.first)) {}
    __device__ Word &operator[](int i) const { return ((Word *)(other ^ link))[i]; }
};

// The pointer's unused bits hold something else.
struct Packed {
    static constexpr uint64_t ADDRESS = 0x0000fffffffffffc;
    uint64_t bits;
    Packed(Operand operand, Random &random) : bits(uint64_t(operand.first) | (random.next() & ~ADDRESS)) {}
    __device__ Word &operator[](int i) const { return ((Word *)(bits & ADDRESS))[i]; }
};

struct Halves {
    unsigned high, low;
    Halves(Operand operand, Random &) : high(uint64_t(operand.first) >> 32), low(uint64_t(operand.first)) {}
    __device__ Word &operator[](int i) const { return ((Word *)(uint64_t(high) << 32 | low))[i]; }
};

struct RoundedUp {
    char *unaligned;
    RoundedUp(Operand operand, Random &random) : unaligned((char *)operand.first - random.below(4)) {}
    __device__ Word &operator[](int i) const { return ((Word *)((uintptr_t(unaligned) + 3) & ~uintptr_t(3)))[i]; }
};

// Only one of two pointers is used.
struct Choice {
    Word *left, *right;
    int is_left;
    Choice(Operand operand, Random &random) : is_left(random.below(2)) {
        left = right = random.one_of<Word *>({nullptr, operand.other, operand.stale});
        (is_left ? left : right) = operand.first;
    }
    __device__ Word &operator[](int i) const { return (is_left ? left : right)[i]; }
};

// A pointer for each part, of which the last ones may be unused.
struct Chunks {
    Word *chunks[4];
    int length;
    Chunks(Operand operand, Random &random) : length(operand.count / 4 + 1 + random.below(operand.count)) {
        for (int k = 0; k < 4; k++) chunks[k] = k * length <= operand.count ? operand.first + k * length : operand.stale;
    }
    __device__ Word &operator[](int i) const { return chunks[i / length][i % length]; }
};

__device__ __noinline__ Word *advance(Word *pointer, int words) { return pointer + words; }

struct ThroughCall : FromEnd {
    using FromEnd::FromEnd;
    __device__ Word &operator[](int i) const { return advance(end, i - count - 1)[1]; }
};

constexpr int THREADS = 128;

struct ThroughShared : Biased<int> {
    using Biased::Biased;
    __device__ Word &operator[](int i) const {
        __shared__ Word *volatile slots[THREADS];
        slots[threadIdx.x] = biased;
        return slots[threadIdx.x][origin + i];
    }
};

__host__ __device__ inline Word mix(Word to, Word from, Word salt) { return to * 31 + (from ^ salt); }

template <class Idiom> struct Operands {
    Idiom to, from;
};

// Each of these mixes `count` words of one array into another.

template <class Idiom> __global__ void mix_passed(Operands<Idiom> all, int count, Word salt) {
    for (int i = thread_index(); i < count; i += gridDim.x * blockDim.x) all.to[i] = mix(all.to[i], all.from[i], salt);
}

template <class Idiom> __global__ void mix_loaded(const Operands<Idiom> *all, int count, Word salt) {
    int i = thread_index();
    if (i < count) all->to[i] = mix(all->to[i], all->from[i], salt);
}

__global__ void mix_walking(Word *to_end, const Word *from_end, int count, Word salt) {
    int skipped = thread_index() * 8;
    if (skipped >= count) return;
    const Word *from = from_end - skipped;
    for (Word *to = to_end - skipped, *stop = to - min(8, count - skipped); to != stop;) {
        --to, --from;
        *to = mix(*to, *from, salt);
    }
}

// Four words at a time where they are aligned, and the rest one by one.
__global__ void mix_vectors(Word *to, const Word *from, int count, Word salt) {
    int head = min(count, int(-uintptr_t(to) % 16 / 4)), vectors = (count - head) / 4, i = thread_index();
    if (i < vectors) {
        uint4 &place = ((uint4 *)(to + head))[i], old = place;
        const Word *in = from + head + 4 * i;
        place = {mix(old.x, in[0], salt), mix(old.y, in[1], salt), mix(old.z, in[2], salt), mix(old.w, in[3], salt)};
    }
    int single = i < head ? i : i + 4 * vectors;
    if (single < count) to[single] = mix(to[single], from[single], salt);
}

// One generic pointer leads to shared, local or global memory.
__global__ void mix_staged(Word *to, const Word *from, int count, Word salt) {
    __shared__ Word tile[THREADS];
    Word own[4];
    int i = thread_index();
    if (i >= count) return;
    Word *places[] = {tile + threadIdx.x, own + salt % 4, to + i}, old = to[i];
    volatile Word *place = places[(i + salt) % 3];
    *place = from[i];
    to[i] = mix(old, *place, salt);
}

__global__ void fill(Word *to, int count, Word salt) {
    if (thread_index() < count) to[thread_index()] = salt + thread_index();
}

// Room for the operands of any idiom.
struct Table {
    uint64_t words[10];
};

__global__ void store(Table *place, Table table) { *place = table; }
