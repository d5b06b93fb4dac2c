#include "paths.h"

#include <atomic>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace snug {
namespace {

#ifdef __x86_64__
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}

bool has_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

// Linux saves the tiles' 8 KiB only for processes that ask, and kills others that use them.
bool has_amx() {
    constexpr unsigned kNeeded = 1u << 25 | 1u << 24 | 1u << 22;  // int8, the tiles and bfloat16
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    unsigned eax, ebx, ecx, edx;
    return has_vnni() && __builtin_cpu_supports("avx512bf16") && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & kNeeded) == kNeeded && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Path*> detect() {
    std::vector<const Path*> found;
#ifdef __x86_64__
    if (has_amx()) found.push_back(&amx);
    if (has_vnni()) found.push_back(&vnni);
    if (has_avx512()) found.push_back(&avx512);
    if (has_avx2()) found.push_back(&avx2);
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon);
#endif
    found.push_back(&portable);
    return found;
}

std::atomic<const Path*>& current() {
    static std::atomic<const Path*> chosen = usable_paths().front();
    return chosen;
}

}  // namespace

const std::vector<const Path*>& usable_paths() {
    static const std::vector<const Path*> found = detect();
    return found;
}

const Path& path() { return *current(); }
void use_path(const Path& chosen) { current() = &chosen; }

}  // namespace snug
