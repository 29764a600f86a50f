// A libcuda.so.1 for a machine without a GPU, which NVIDIA's cuda-bindings loads as it would the real one. It has
// two devices. Memory is the host's, and each CUDA thread is a coroutine that runs until its next shuffle or
// barrier. So a lane gets as far ahead of the others as CUDA allows.
//
// It catches missing barriers, lanes that skip a shuffle, misaligned vectors, use of memory that was never written,
// access past an allocation, and a launch in the wrong context. It cannot show races between blocks or streams, or speed.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "device.h"

Index threadIdx, blockIdx;

extern "C" {  // for the tests
void* stand_in_stream;
long stand_in_device, stand_in_launches, stand_in_uploaded_bytes, stand_in_allocations, stand_in_waits;
long stand_in_skips_kernels;  // so that the host's share of a call can be timed
}

namespace {
constexpr int kDevices = 2, kWarp = 32, kMostThreads = 1024, kStack = 256 << 10, kPage = 4096, kCache = 16 << 10;
enum { kInvalidValue = 1, kBadImage = 200, kNoContext = 201, kBadHandle = 400, kNotFound = 500, kNotReady = 600, kDiverged = 719 };

struct Lane {
  ucontext_t context;
  enum { kReady, kWaiting, kDone } state;
  uint64_t sent, received;
  int distance;
};

struct Context {
  int device;
};

struct Loaded {  // a module, or one of its functions
  Context* context;
  void* code;
};

Lane lanes[kMostThreads];
ucontext_t scheduler;
void (*kernel)(void**);
void** arguments;
std::map<char*, size_t> mappings;
std::mutex one_at_a_time;
Context primary_contexts[kDevices] = {{0}, {1}};
thread_local std::vector<Context*> contexts;
int fault;  // stays, as on a GPU

void run_lane() {
  kernel(arguments);
  lanes[threadIdx.x].state = Lane::kDone;
}

bool wait_alike(Lane* first, int count) {
  for (int n = 0; n < count; n++)
    if (first[n].state != Lane::kWaiting || first[n].distance != first[0].distance) return false;
  return true;
}

bool release_block(int threads) {
  if (!wait_alike(lanes, threads) || lanes[0].distance != stand_in::kWholeBlock) return false;
  for (int n = 0; n < threads; n++) lanes[n].state = Lane::kReady;
  return true;
}

bool release_warp(Lane* warp) {
  if (!wait_alike(warp, kWarp) || warp[0].distance == stand_in::kWholeBlock) return false;
  for (int n = 0; n < kWarp; n++) {
    warp[n].received = warp[n ^ warp[n].distance].sent;
    warp[n].state = Lane::kReady;
  }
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
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
      if (lanes[threadIdx.x].state == Lane::kReady) swapcontext(&scheduler, &lanes[threadIdx.x].context);
    for (int n = 0; n < threads; n += kWarp) moved |= release_warp(lanes + n);
    moved |= release_block(threads);
  }
  for (int n = 0; n < threads; n++)
    if (lanes[n].state != Lane::kDone) return false;
  return true;
}

int status() { return contexts.empty() ? kNoContext : fault; }

int wait() {
  stand_in_waits++;
  return status();
}

template <class T, class U>
int answer(T* place, U value) {
  *place = value;
  return 0;
}
}  // namespace

uint64_t stand_in::exchange(unsigned mask, uint64_t mine, int distance) {
  Lane& lane = lanes[threadIdx.x];
  lane.state = Lane::kWaiting;
  lane.sent = mine;
  lane.distance = distance;
  if (mask != ~0u) fault = kDiverged;
  swapcontext(&lane.context, &scheduler);
  return lane.received;
}

extern "C" {
int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* result) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  if (result) *result = !*function;
  return 0;
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return answer(version, 13000); }
int cuGetErrorString(int error, const char** text) {
  return answer(text, error == kDiverged ? "a warp's lanes did not all meet" : error == kNoContext ? "no context" : "invalid argument");
}

int cuDeviceGetCount(int* count) { return answer(count, kDevices); }
int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
int cuDeviceGetName(char* name, int size, int) { return !strncpy(name, "stand-in on the CPU", size); }
int cuDeviceGetPCIBusId(char* text, int size, int device) { return snprintf(text, size, "0000:0%d:00.0", device) < 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
  enum { kL2CacheSize = 38, kMajor = 75 };
  int arch = atoi(getenv("STAND_IN_ARCH") ?: "90");
  return answer(value, which == kL2CacheSize ? kCache : which == kMajor ? arch / 10 : arch % 10);
}

int cuDevicePrimaryCtxRetain(Context** context, int device) { return answer(context, primary_contexts + device); }
int cuCtxPushCurrent(Context* context) {
  contexts.push_back(context);
  return 0;
}
int cuCtxPopCurrent(Context** context) {
  if (contexts.empty()) return kNoContext;
  *context = contexts.back();
  contexts.pop_back();
  return 0;
}
int cuCtxGetDevice(int* device) { return contexts.empty() ? kNoContext : answer(device, contexts.back()->device); }
int cuCtxSynchronize() { return wait(); }
int cuStreamSynchronize(void*) { return wait(); }

// The stand-in's compiler makes a shared library, which follows its length.
int cuModuleLoadData(Loaded** module, const uint64_t* image) {
  if (status()) return status();
  static std::atomic<int> modules;  // dlopen would take a name that came again for the earlier library
  std::string name = std::string(getenv("TMPDIR") ?: "/tmp") + "/stand-in-" + std::to_string(modules++) + "-XXXXXX";
  char* path = name.data();
  int file = mkstemp(path);
  write(file, image + 1, image[0]);
  close(file);
  void* library = dlopen(path, RTLD_NOW);
  unlink(path);
  return library ? answer(module, new Loaded{contexts.back(), library}) : kBadImage;
}

int cuModuleGetFunction(Loaded** function, Loaded* module, const char* name) {
  void* entry = dlsym(module->code, (std::string(name) + "_entry").c_str());
  return entry ? answer(function, new Loaded{module->context, entry}) : kNotFound;
}

int cuLaunchKernel(Loaded* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned, void* stream, void** parameters, void** extra) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  if (status()) return status();
  if (function->context != contexts.back()) return kBadHandle;
  if (!blocks || threads % kWarp || threads > kMostThreads || blocks_y * blocks_z * threads_y * threads_z != 1 || extra)
    return kInvalidValue;
  kernel = reinterpret_cast<void (*)(void**)>(function->code);
  arguments = parameters;
  stand_in_stream = stream;
  stand_in_device = function->context->device;
  stand_in_launches++;
  // Last block first, since CUDA promises no order.
  for (blockIdx.x = stand_in_skips_kernels ? 0 : blocks; !fault && blockIdx.x--;)
    if (!run_block(threads)) fault = kDiverged;
  return status();
}

// An allocation lies between two pages that cannot be touched, as near the second as alignment allows.
int cuMemAlloc(char** address, size_t size) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  if (!size) return kInvalidValue;
  size_t used = (size + 15) / 16 * 16, inside = (used + kPage - 1) / kPage * kPage;
  char* start = static_cast<char*>(mmap(nullptr, inside + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(start + kPage, inside, PROT_READ | PROT_WRITE);
  memset(start + kPage, 0x7F, inside);  // a huge number, as a float or as an index
  mappings[start] = inside + 2 * kPage;
  *address = start + kPage + inside - used;
  stand_in_allocations++;
  return status();
}

int cuMemFree(char* address) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  auto mapping = --mappings.upper_bound(address);
  munmap(mapping->first, mapping->second);
  mappings.erase(mapping);
  return wait();
}

int cuMemcpyHtoD(void* to, void* from, size_t size) {
  memcpy(to, from, size);
  stand_in_uploaded_bytes += size;
  return wait();
}
int cuMemcpyDtoH(void* to, void* from, size_t size) {
  memcpy(to, from, size);
  return wait();
}
int cuMemsetD8Async(void* to, unsigned char byte, size_t size, void*) {
  memset(to, byte, size);
  return status();
}

using Clock = std::chrono::steady_clock;
int cuEventCreate(Clock::time_point** event, unsigned) { return status() ?: answer(event, new Clock::time_point); }
int cuEventRecord(Clock::time_point* event, void*) { return status() ?: answer(event, Clock::now()); }
int cuEventQuery(Clock::time_point*) { return kNotReady; }  // as if the host were always ahead
int cuEventSynchronize(Clock::time_point*) { return wait(); }
int cuEventElapsedTime(float* milliseconds, Clock::time_point* start, Clock::time_point* stop) {
  return status() ?: answer(milliseconds, std::chrono::duration<float, std::milli>(*stop - *start).count());
}
}
