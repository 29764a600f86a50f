// A libcuda.so.1 for a machine without a GPU. Memory is the host's, and each CUDA thread is a coroutine that
// runs until its next shuffle or barrier. So a lane gets as far ahead of the others as CUDA allows.
//
// It catches missing barriers, lanes that skip a shuffle, misaligned vectors, use of memory that was never
// written, and access past an allocation. It cannot show races between blocks or streams, or speed.
#include <sys/mman.h>
#include <ucontext.h>

#include <chrono>
#include <map>
#include <mutex>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

namespace {
constexpr int kWarp = 32, kMostThreads = 1024, kStack = 256 << 10, kPage = 4096;
enum { kInvalidConfiguration = 9, kNoContext = 201, kDiverged = 719 };

struct Lane {
  ucontext_t context;
  enum { kReady, kWaiting, kDone } state;
  uint64_t sent, received;
  int distance;
};

Lane lanes[kMostThreads];
ucontext_t scheduler;
const std::function<void()>* body;
std::map<char*, size_t> mappings;
std::mutex one_at_a_time;
thread_local int contexts;
int fault;  // stays, as on a GPU

void run_lane() {
  (*body)();
  lanes[threadIdx.x].state = Lane::kDone;
}

// Lets a warp go on if all of its lanes wait at the same kind of meeting.
bool release(Lane* warp) {
  for (int n = 0; n < kWarp; n++)
    if (warp[n].state != Lane::kWaiting || warp[n].distance != warp[0].distance) return false;
  for (int n = 0; n < kWarp; n++) warp[n].received = warp[n ^ warp[n].distance].sent, warp[n].state = Lane::kReady;
  return true;
}

bool run_block(int threads) {
  static char* stacks = new char[size_t(kMostThreads) * kStack];
  for (int n = 0; n < threads; n++) {
    getcontext(&lanes[n].context);
    lanes[n].context.uc_stack = {stacks + size_t(n) * kStack, 0, kStack};
    lanes[n].context.uc_link = &scheduler;
    lanes[n].state = Lane::kReady;
    makecontext(&lanes[n].context, run_lane, 0);
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (int n = 0; n < threads; n++)
      if (lanes[n].state == Lane::kReady) threadIdx.x = n, swapcontext(&scheduler, &lanes[n].context);
    for (int n = 0; n < threads; n += kWarp) moved |= release(lanes + n);
  }
  for (int n = 0; n < threads; n++)
    if (lanes[n].state != Lane::kDone) return false;
  return true;
}

int status() { return contexts ? fault : kNoContext; }
}  // namespace

extern "C" {
// For the tests.
void* stand_in_stream;
long stand_in_launches, stand_in_uploaded_bytes;
}

cudaError_t stand_in::launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  if (config.blockDim.x % kWarp || config.blockDim.x > kMostThreads) return kInvalidConfiguration;
  body = &thread, stand_in_stream = config.stream, stand_in_launches++;
  // Last block first, since CUDA promises no order.
  for (blockIdx.x = config.gridDim.x; !status() && blockIdx.x--;)
    if (!run_block(config.blockDim.x)) fault = kDiverged;
  return status();
}

uint64_t stand_in::meet(unsigned mask, uint64_t mine, int distance) {
  Lane& lane = lanes[threadIdx.x];
  lane.state = Lane::kWaiting, lane.sent = mine, lane.distance = distance;
  if (mask != ~0u) fault = kDiverged;
  swapcontext(&lane.context, &scheduler);
  return lane.received;
}

cudaError_t cudaGetDevice(int* device) { return *device = 0; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == kDiverged ? "a warp's lanes did not all meet" : error == kNoContext ? "no context" : "bad launch";
}

extern "C" {
int cuInit(unsigned) { return 0; }
int cuGetErrorString(int error, const char** text) { return *text = cudaGetErrorString(error), 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int size, int) { return strncpy(name, "stand-in on the CPU", size), 0; }
int cuDeviceGetPCIBusId(char* text, int size, int) { return strncpy(text, "0000:00:00.0", size), 0; }
int cuDeviceGetAttribute(int* value, int which, int) { return *value = which == 38 ? 1024 : which == 75 ? 9 : 0, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &contexts, 0; }
int cuCtxPushCurrent_v2(void*) { return contexts++, 0; }
int cuCtxPopCurrent_v2(void**) { return contexts--, 0; }
int cuCtxSynchronize() { return status(); }
int cuStreamSynchronize(void*) { return status(); }

// An allocation lies between two pages that cannot be touched, as near the second as alignment allows.
int cuMemAlloc_v2(char** address, size_t size) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  size_t used = (size + 15) / 16 * 16, inside = (used + kPage - 1) / kPage * kPage;
  char* start = static_cast<char*>(mmap(nullptr, inside + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(start + kPage, inside, PROT_READ | PROT_WRITE);
  memset(start + kPage, 0x7F, inside);  // a huge number, as a float or as an index
  mappings[start] = inside + 2 * kPage, *address = start + kPage + inside - used;
  return status();
}

int cuMemFree_v2(char* address) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  auto mapping = --mappings.upper_bound(address);
  munmap(mapping->first, mapping->second), mappings.erase(mapping);
  return status();
}

int cuMemcpyHtoD_v2(void* to, void* from, size_t size) {
  return stand_in_uploaded_bytes += size, memcpy(to, from, size), status();
}
int cuMemcpyDtoH_v2(void* to, void* from, size_t size) { return memcpy(to, from, size), status(); }
int cuMemsetD8Async(void* to, unsigned char byte, size_t size, void*) { return memset(to, byte, size), status(); }

using Clock = std::chrono::steady_clock;
int cuEventCreate(Clock::time_point** event, unsigned) { return *event = new Clock::time_point, status(); }
int cuEventRecord(Clock::time_point* event, void*) { return *event = Clock::now(), status(); }
int cuEventQuery(Clock::time_point*) { return 600; }  // not ready, as if the host were always ahead
int cuEventSynchronize(Clock::time_point*) { return status(); }
int cuEventElapsedTime(float* milliseconds, Clock::time_point* start, Clock::time_point* stop) {
  return *milliseconds = std::chrono::duration<float, std::milli>(*stop - *start).count(), status();
}
}
