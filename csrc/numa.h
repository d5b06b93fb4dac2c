// The memory nodes on which this process has cores, numbered from 0.
#pragma once

#include "arguments.h"

namespace snug {

Index node_count();

// Keeps the calling thread on one node's cores. With one node it does nothing.
void move_to_node(Index node);

// Says where the untouched pages of `pieces` equal runs of bytes should be. With several nodes, each gets an equal
// part of every run, in order. With one, they should be huge pages.
void place(Byte* data, Index pieces, Index piece_bytes);

}  // namespace snug
