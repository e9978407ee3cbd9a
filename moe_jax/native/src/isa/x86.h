// What an x86-64 processor offers. This asks it directly, because the compilers' own test knows
// only the features of their day.
//
// Instructions newer than AVX-512 itself are written as assembly, so they need no target of their
// own. With MOE_MODELS defined, the software models in tests/native/models take the place of every
// instruction newer than AVX2.
#pragma once

// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cpuid.h>
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "target.h"
#if defined(MOE_MODELS)
#include "models/instructions.h"
#endif

namespace moe::x86 {

#define MOE_AVX2 "avx2,fma,f16c"
#if defined(MOE_MODELS)
#define MOE_AVX512 MOE_AVX2
constexpr bool kModels = true;
#else
#define MOE_AVX512 "avx512f,avx512bw,avx512dq,avx512vl,fma"
constexpr bool kModels = false;
#endif

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// All zeros if the processor does not know the leaf.
inline Leaf cpuid(unsigned leaf, unsigned subleaf = 0) {
  Leaf answer;
  if (leaf <= unsigned(__get_cpuid_max(0, nullptr))) {
    __cpuid_count(leaf, subleaf, answer.eax, answer.ebx, answer.ecx, answer.edx);
  }
  return answer;
}

inline Leaf later_features() { return cpuid(7).eax >= 1 ? cpuid(7, 1) : Leaf{}; }

inline bool has_bits(unsigned word, std::initializer_list<int> bits) {
  return std::all_of(bits.begin(), bits.end(), [=](int bit) { return word >> bit & 1; });
}

// The kinds of register that the system saves when it switches threads.
inline unsigned saved_state() {
  constexpr int kOsXsave = 27;
  unsigned low = 0, high;
  if (has_bits(cpuid(1).ecx, {kOsXsave})) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// The permission is for the whole process.
inline bool may_use_tiles() {
#if defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // which old headers lack
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

inline bool has_avx2() {
  constexpr int kXmmState = 1, kYmmState = 2, kFma = 12, kAvx = 28, kF16c = 29, kAvx2 = 5;
  return has_bits(saved_state(), {kXmmState, kYmmState}) &&
         has_bits(cpuid(1).ecx, {kFma, kAvx, kF16c}) && has_bits(cpuid(7).ebx, {kAvx2});
}

inline bool has_avx_vnni() {
  constexpr int kAvxVnni = 4;
  return has_avx2() && (kModels || has_bits(later_features().eax, {kAvxVnni}));
}

inline bool has_avx512() {
  constexpr int kMaskState = 5, kZmmState = 6, kHighZmmState = 7;
  constexpr int kF = 16, kDq = 17, kBw = 30, kVl = 31;
  return has_avx2() &&
         (kModels || (has_bits(saved_state(), {kMaskState, kZmmState, kHighZmmState}) &&
                      has_bits(cpuid(7).ebx, {kF, kDq, kBw, kVl})));
}

inline bool has_avx512_vnni() {
  constexpr int kVnni = 11;
  return has_avx512() && (kModels || has_bits(cpuid(7).ecx, {kVnni}));
}

inline bool has_avx512_bf16() {
  constexpr int kBf16 = 5;
  return has_avx512() && (kModels || has_bits(later_features().eax, {kBf16}));
}

inline bool is_zen5_or_later() {
  constexpr unsigned kZen5Family = 0x1a;
  const unsigned version = cpuid(1).eax, family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
  return cpuid(0).ebx == signature_AMD_ebx && family >= kZen5Family;
}

inline bool has_amx() {
  constexpr int kConfigState = 17, kTileState = 18, kBf16 = 22, kTile = 24, kInt8 = 25;
  return has_avx512() &&
         (kModels || (has_bits(saved_state(), {kConfigState, kTileState}) &&
                      has_bits(cpuid(7).edx, {kBf16, kTile, kInt8}) && may_use_tiles()));
}

}  // namespace moe::x86
