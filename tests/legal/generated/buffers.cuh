// Buffers from each of CUDA's allocators, with what the host expects them to hold.

#pragma once

#include <map>
#include <vector>

#include "../../../include/gpusafe.h"
#include "../../driver.cuh"
#include "idioms.cuh"

enum class Allocator { Device, Pitched, Ordered, OwnPool, LimitedPool, Managed, Pinned, Registered, Mapped, Variable, Carved };

// Whether each thread also carves buffers from one large allocation.
inline bool has_own_pools;

constexpr int MAX_WORKERS = 3, VARIABLE_WORDS = 2000, POOL_BYTES = 32 << 20;
__device__ Word variable[MAX_WORKERS * VARIABLE_WORDS];

struct Buffer {
    Allocator allocator;
    Word *words;
    std::vector<Word> expected;
    // Follows its last use.
    cudaEvent_t used;

    int count() const { return expected.size(); }
    bool is_on_host() const { return allocator == Allocator::Pinned || allocator == Allocator::Registered; }
};

// What one thread allocates from.
class Allocators {
    cudaMemPool_t own_pool = new_pool(0), limited_pool = new_pool(256 << 20);
    Word *slice;
    bool is_slice_taken = false;
    char *pool = nullptr;
    // The end of each carved buffer, by its start.
    std::map<size_t, size_t> carved;

    Word *carve(size_t bytes, Random &random) {
        size_t alignment = random.one_of({4, 128, 512}), taken = bytes + random.one_of({0, 256}), start = 0;
        for (auto [other, end] : carved) {
            if (start + taken <= other) break;
            start = (end + alignment - 1) / alignment * alignment;
        }
        REQUIRE((carved[start] = start + taken) <= POOL_BYTES);
        gpusafe_register(pool + start, bytes);
        return (Word *)(pool + start);
    }

    // Many end at or beside the edge of a page.
    static int choose_count(Random &random) {
        if (random.one_in(25)) return (1 << 18) * (1 + random.below(2)) + random.below(3) - 1;
        int edge = random.one_of({128, 1024, 16384}) + random.below(3) - 1;
        return random.one_of({1 + random.below(8), 1 + random.below(300), 1 + random.below(9000), edge});
    }

  public:
    explicit Allocators(int worker) {
        CHECK(cudaGetSymbolAddress((void **)&slice, variable));
        slice += worker * VARIABLE_WORDS;
        if (has_own_pools) CHECK(cudaMalloc(&pool, POOL_BYTES));
    }

    ~Allocators() {
        CHECK(cudaMemPoolDestroy(own_pool));
        CHECK(cudaMemPoolDestroy(limited_pool));
        CHECK(cudaFree(pool));
    }

    void trim() { CHECK(cudaMemPoolTrimTo(own_pool, 0)); }

    // The buffer may be used in `stream`, and holds nothing yet.
    Buffer allocate(Random &random, cudaStream_t stream) {
        using enum Allocator;
        Allocator allocator = random.one_in(3) ? Device : Allocator(random.below(int(Variable) + !is_slice_taken));
        if (has_own_pools && random.one_in(3)) allocator = Carved;
        size_t count = choose_count(random), bytes = count * sizeof(Word), pitch;
        Word *words = nullptr;
        switch (allocator) {
        case Device: CHECK(cudaMalloc(&words, bytes)); break;
        case Pitched: CHECK(cudaMallocPitch(&words, &pitch, bytes, 1)); break;
        case Ordered: CHECK(cudaMallocAsync(&words, bytes, stream)); break;
        case OwnPool: CHECK(cudaMallocFromPoolAsync(&words, bytes, own_pool, stream)); break;
        case LimitedPool: CHECK(cudaMallocFromPoolAsync(&words, bytes, limited_pool, stream)); break;
        case Managed: CHECK(cudaMallocManaged(&words, bytes)); break;
        case Pinned: CHECK(cudaMallocHost(&words, bytes)); break;
        case Registered:
            REQUIRE(posix_memalign((void **)&words, 4096, (bytes + 4095) / 4096 * 4096) == 0);
            CHECK(cudaHostRegister(words, bytes, cudaHostRegisterDefault));
            break;
        case Mapped:
            count = std::min(count, GRANULE / sizeof(Word));
            map_granule((char *)(words = (Word *)reserve_granules(1)));
            break;
        case Carved: words = carve(bytes, random); break;
        case Variable: words = slice, count = VARIABLE_WORDS, is_slice_taken = true;
        }
        return {allocator, words, std::vector<Word>(count)};
    }

    // `stream` comes after the buffer's last use.
    void release(const Buffer &buffer, Random &random, cudaStream_t stream) {
        using enum Allocator;
        bool is_pooled = buffer.allocator >= Ordered && buffer.allocator <= LimitedPool;
        if (is_pooled ? !random.one_in(8) : buffer.allocator == Device && random.one_in(8)) {
            return CHECK(cudaFreeAsync(buffer.words, stream));
        }
        // Programs rely on a free to wait only for memory from `cudaMalloc`.
        if (buffer.allocator != Device) CHECK(cudaEventSynchronize(buffer.used));
        switch (buffer.allocator) {
        case Pinned: return CHECK(cudaFreeHost(buffer.words));
        case Registered: CHECK(cudaHostUnregister(buffer.words)); return free(buffer.words);
        case Mapped: unmap_granule((char *)buffer.words); return CHECK(cuMemAddressFree(CUdeviceptr(buffer.words), GRANULE));
        case Carved: carved.erase((char *)buffer.words - pool); return gpusafe_release(buffer.words);
        case Variable: is_slice_taken = false; return;
        default: CHECK(cudaFree(buffer.words));
        }
    }
};
