// Every system header that the kernels use. An instruction set's file includes this before its target pragma,
// or the library's inline functions would be compiled for that target and shared with the other paths.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <numeric>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#define QK_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define QK_BEGIN_TARGET(features) \
  QK_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define QK_END_TARGET QK_PRAGMA(clang attribute pop)
#define QK_UNROLL QK_PRAGMA(unroll)
#else
#define QK_BEGIN_TARGET(features) QK_PRAGMA(GCC push_options) QK_PRAGMA(GCC target(features))
#define QK_END_TARGET QK_PRAGMA(GCC pop_options)
#define QK_UNROLL QK_PRAGMA(GCC unroll 16)
#endif
