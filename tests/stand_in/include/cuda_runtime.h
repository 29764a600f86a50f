// What generated kernels use of CUDA, for g++. driver.cc runs their threads.
#pragma once
#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>  // before `alignas` is redefined

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(threads)
#define __shared__ static  // one block runs at a time
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)  // TVM writes it after `static`, where C++ does not allow it

// As on a GPU, a vector must be aligned to its size: the tests compile with a check of that.
#define VECTORS(name, T)                                                  \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                    \
  struct __align__(16) name##4 { T x, y, z, w; };                         \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }              \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(double, double)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(longlong, long long)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx;

using cudaError_t = int;
using cudaStream_t = void*;
enum { cudaSuccess = 0, cudaErrorCudartUnloading = 4 };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace stand_in {
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
uint64_t meet(unsigned mask, uint64_t mine, int distance);  // waits for the warp, and gives another lane's word
}  // namespace stand_in

cudaError_t cudaGetDevice(int* device);
const char* cudaGetErrorString(cudaError_t error);
inline const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

template <class Kernel, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Args... args) {
  return stand_in::launch(*config, [&] { kernel(args...); });
}

inline void __syncwarp(unsigned mask) { stand_in::meet(mask, 0, 0); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int) {
  uint64_t word = 0;
  memcpy(&word, &value, sizeof value);
  word = stand_in::meet(mask, word, distance);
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
