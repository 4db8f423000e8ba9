// The choices of a generated program, which follow from its seed alone.

#pragma once

#include <stdint.h>

#include <initializer_list>
#include <iterator>

// SplitMix64.
struct Random {
    uint64_t state;

    uint64_t next() {
        uint64_t bits = state += 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        return bits ^ bits >> 31;
    }

    int below(size_t limit) { return int(next() % limit); }
    bool one_in(int count) { return below(count) == 0; }
    template <class List> auto &among(List &list) { return list[below(std::size(list))]; }
    template <class T> T one_of(std::initializer_list<T> list) { return list.begin()[below(list.size())]; }
};
