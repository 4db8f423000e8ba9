// The places of the latest buffers of all threads, live or freed. Biased pointers are aimed at them, since
// they would seldom lie there by chance.

#pragma once

#include <limits>
#include <mutex>

#include "random.cuh"

using Word = uint32_t;

class Landmarks {
    static constexpr int KEPT = 64;
    struct {
        Word *first;
        int count;
    } places[KEPT] = {};
    size_t added = 0;
    std::mutex mutex;

  public:
    void add(Word *first, int count) {
        std::lock_guard lock(mutex);
        places[added++ % KEPT] = {first, count};
    }

    // How far `word` is from a point in or beside one of them, or zero if no such distance fits. Addresses
    // differ from run to run, so they decide nothing that `random` is asked.
    template <class Index> Index distance_to(const Word *word, Random &random) {
        size_t skipped = random.below(random.one_of({4, KEPT})), inside = random.next();
        int beside = random.one_of({0, 1, 4, random.below(200)}), side = random.below(4);
        std::lock_guard lock(mutex);
        for (size_t age = skipped; age < skipped + KEPT; age++) {
            auto [first, count] = places[(added - 1 - age) % KEPT];
            if (!first) continue;
            Word *points[] = {first - beside, first + beside, first + inside % count, first + count + beside};
            uintptr_t point = uintptr_t(points[side]), own = uintptr_t(word);
            // With a narrow index, the very start of an object that lies at random is taken at its word.
            if (sizeof(Index) < 8 && point % 512 == 0 && (point ^ own) >> 21) point += sizeof(Word);
            long distance = long(own - point) / long(sizeof(Word));
            if (labs(distance) < std::numeric_limits<Index>::max() / 2) return distance;
        }
        return 0;
    }
};

inline Landmarks landmarks;
