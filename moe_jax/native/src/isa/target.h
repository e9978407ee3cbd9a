// Compiles a stretch of a file for a processor that the rest of the library does not require.
#pragma once

#include "../instruction_sets.h"

#define MOE_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define MOE_BEGIN_TARGET(features) \
  MOE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define MOE_END_TARGET MOE_PRAGMA(clang attribute pop)
#else
#define MOE_BEGIN_TARGET(features) MOE_PRAGMA(GCC push_options) MOE_PRAGMA(GCC target(features))
#define MOE_END_TARGET MOE_PRAGMA(GCC pop_options)
#endif
