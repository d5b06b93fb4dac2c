#include "numa.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <string>
#include <thread>
#include <vector>

namespace snug {
namespace {

// Reads a list such as "0-15,32-47".
std::vector<int> read_list(const std::string& name) {
    std::ifstream file("/sys/devices/system/node/" + name);
    std::vector<int> members;
    for (int first; file >> first; file.ignore()) {
        int last = first;
        if (file.peek() == '-') file.ignore() >> last;
        for (int member = first; member <= last; ++member) members.push_back(member);
    }
    return members;
}

std::vector<cpu_set_t> find_nodes() {
    std::vector<cpu_set_t> found;
    cpu_set_t allowed;
    if (sched_getaffinity(getpid(), sizeof allowed, &allowed) != 0) return found;
    for (const int node : read_list("has_memory")) {
        cpu_set_t cores;
        CPU_ZERO(&cores);
        for (const int core : read_list("node" + std::to_string(node) + "/cpulist")) {
            if (CPU_ISSET(core, &allowed)) CPU_SET(core, &cores);
        }
        if (CPU_COUNT(&cores)) found.push_back(cores);
    }
    return found;
}

const std::vector<cpu_set_t>& nodes() {
    static const auto& found = *new std::vector(find_nodes());  // The pool's helpers outlive `main`.
    return found;
}

}  // namespace

Index node_count() { return nodes().empty() ? 1 : nodes().size(); }

void move_to_node(Index node) {
    if (node_count() > 1) sched_setaffinity(0, sizeof(cpu_set_t), &nodes()[node]);
}

// A page lands on the node that first writes to it. `mbind` would split the mapping at every part, and a large model
// has more parts than Linux allows a process mappings.
void place(Byte* data, Index pieces, Index piece_bytes) {
    const Index page = sysconf(_SC_PAGESIZE), count = node_count(), address = reinterpret_cast<Index>(data);
    const auto page_from = [=](Index offset) { return round_up(address + offset, page) - address; };
    const Index whole_pages = (pieces * piece_bytes - page_from(0)) / page;
    if (whole_pages <= 0) return;
    madvise(data + page_from(0), whole_pages * page, count == 1 ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    if (count == 1) return;

    std::vector<std::jthread> writers;
    for (Index node = 0; node < count; ++node) {
        writers.emplace_back([=] {
            move_to_node(node);
            for (Index start = 0; start < pieces * piece_bytes; start += piece_bytes) {
                const Index end = start + piece_bytes * (node + 1) / count;
                for (Index at = page_from(start + piece_bytes * node / count); at < end; at += page) {
                    volatile Byte* byte = data + at;
                    *byte = *byte;
                }
            }
        });
    }
}

}  // namespace snug
