// What generated kernels use of CUDA, for g++. It takes the place of their prelude. driver.cc runs their threads.
#pragma once
#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>  // before `alignas` is redefined

#define AUTOSPARSE_PRELUDE
using uint = unsigned;
using ushort = unsigned short;
using uchar = unsigned char;
using half = _Float16;
#define CUDART_INF_F HUGE_VALF
#define CUDART_INF HUGE_VAL
#define CUDART_NAN_F nanf("")
#define CUDART_NAN nan("")

#define __global__
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)  // TVM writes it after `static`, where C++ does not allow it

// As on a GPU, a vector must be aligned to its size: the tests compile with a check of that.
#define VECTORS(name, T)                                     \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };       \
  struct __align__(16) name##4 { T x, y, z, w; };            \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(double, double)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(longlong, long long)

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;

namespace stand_in {
constexpr int kWholeBlock = -1;  // a distance that waits for the block, and exchanges nothing

// Waits for the warp, and returns the word of the lane at this distance.
uint64_t exchange(unsigned mask, uint64_t mine, int distance);

template <class... Parameters, size_t... N>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<N...>) {
  kernel(*static_cast<Parameters*>(arguments[N])...);
}

// Calls a kernel with its arguments as cuLaunchKernel takes them.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  static_assert(((sizeof(Parameters) == 8) && ...), "the launcher passes only 64-bit words");
  call(kernel, arguments, std::index_sequence_for<Parameters...>());
}
}  // namespace stand_in

inline void __syncwarp(unsigned mask) { stand_in::exchange(mask, 0, 0); }
inline void __syncthreads() { stand_in::exchange(~0u, 0, stand_in::kWholeBlock); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int) {
  uint64_t word = 0;
  memcpy(&word, &value, sizeof value);
  word = stand_in::exchange(mask, word, distance);
  memcpy(&value, &word, sizeof value);
  return value;
}

inline int atomicOr(int* cell, int bits) { return __atomic_fetch_or(cell, bits, __ATOMIC_RELAXED); }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline long min(long a, long b) { return a < b ? a : b; }
inline long max(long a, long b) { return a > b ? a : b; }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
