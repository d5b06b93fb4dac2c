// AMX's tile registers are given their shapes before use, and released afterwards.
#pragma once

#include "vectors.h"

namespace snug {
namespace {

struct alignas(64) TileShapes {
    Byte palette = 1, reserved[15] = {};
    uint16_t row_bytes[16];
    Byte rows[16];
};

constexpr TileShapes kWholeTiles = {
    .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
    .rows = {16, 16, 16, 16, 16, 16, 16, 16},
};

// GCC's tile intrinsics do not say that they touch memory.
INLINE void fence_tiles() { asm volatile("" ::: "memory"); }

struct Tiles {
    explicit Tiles(const TileShapes& shapes) { _tile_loadconfig(&shapes); }
    Tiles(const Tiles&) = delete;
    ~Tiles() { _tile_release(); }
};

}  // namespace
}  // namespace snug
