// The process's one pool of threads. Whoever calls is its first thread, and calls from several take turns.
#pragma once

#include "arguments.h"

namespace snug {

Index pool_size();  // It is 0 until it is set.
void resize_pool(Index threads);

void run_tasks(Index count, void (*run)(const void* context, Index task), const void* context);

// Calls `body` on each of 0 to `count`. Thread i starts on the i-th share in order, and then helps with the others.
template <class Body>
void parallel(Index count, const Body& body) {
    run_tasks(count, [](const void* context, Index task) { (*static_cast<const Body*>(context))(task); }, &body);
}

}  // namespace snug
