// Software models of the x86 instructions that few test machines have, after Intel's descriptions.
// `make asan` builds the kernels on these. They need only AVX2.
#pragma once

#include <cstdint>

namespace moe::model {

void vpdpbusd(void* sums, const void* unsigned_bytes, const void* signed_bytes, int lanes);
void vdpbf16ps(void* sums, const void* a, const void* b, int lanes);

// On copies, so that the caller's vectors need no addresses, which AddressSanitizer would watch.
template <class Instruction, class Sums, class Factor>
__attribute__((noinline, no_sanitize_address, target("avx2"))) Sums applied(Instruction instruction,
                                                                            Sums sums, Factor a,
                                                                            Factor b) {
  instruction(&sums, &a, &b, sizeof sums / 4);
  return sums;
}

// Each thread has its own tiles. What would fault on a processor throws std::logic_error, and so
// does configuring tiles that were not released.
void ldtilecfg(const void* config);
void tilerelease();
void tilezero(int tile);
void tileloadd(int tile, const void* from, int64_t stride);
void tilestored(int tile, void* to, int64_t stride);
void tdpbssd(int sums, int a, int b);
void tdpbf16ps(int sums, int a, int b);

}  // namespace moe::model
