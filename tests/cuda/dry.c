/* The dry GPU's driver, runtime, cuBLAS and cuDNN. A function that is not here does nothing and succeeds. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <driver_types.h>
#define GIVE(name, type, value) int name(type* out) { *out = (value); return 0; }
#define ARENA (1ul << 43)

static size_t setting(const char* name) { return getenv(name) ? atol(getenv(name)) : 0; }
static size_t handles = 4096, used, tops[2];
static size_t handle(void) { return __sync_add_and_fetch(&handles, 64); }

/* Memory: the device's arena, then the host's. A block's size lies just before it. */
static char* arena;
__attribute__((constructor)) static void reserve(void) {
  arena = mmap(0, 2 * ARENA, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}
static void* carve(int host, size_t n) {
  size_t page = 1 << 21, at = (size_t)arena + host * ARENA + __sync_fetch_and_add(&tops[host], n + 2 * page);
  size_t* block = (size_t*)((at + page + 8) / page * page);
  block[-1] = n;
  return block;
}
static int claim(size_t n) {
  if (used + n > setting("DRY_CUDA_BYTES")) return cudaErrorMemoryAllocation;
  __sync_fetch_and_add(&used, n);
  return 0;
}
int cudaMalloc(void** p, size_t n) { *p = carve(0, n); return claim(n); }
int cudaFree(size_t* p) { if (p) __sync_fetch_and_sub(&used, p[-1]), madvise(p, p[-1], MADV_DONTNEED); return 0; }
int cudaHostAlloc(void** p, size_t n) { *p = carve(1, n); return 0; }
int cudaMemGetInfo(size_t* left, size_t* all) { *all = setting("DRY_CUDA_BYTES"); *left = *all - used; return 0; }
int cuMemAddressReserve(void** p, size_t n) { *p = carve(0, n); return 0; }
int cuMemCreate(size_t* h, size_t n) { *h = n; return claim(n); }
int cuMemRelease(size_t h) { __sync_fetch_and_sub(&used, h); return 0; }
int cudaMemcpy(void* to, void* from, size_t n) { if (n <= 1 << 20) memmove(to, from, n); return 0; }
int cudaMemcpyAsync(void* to, void* from, size_t n) { return cudaMemcpy(to, from, n); }
int cudaPointerGetAttributes(struct cudaPointerAttributes* a, char* p) {
  size_t at = p - arena;
  *a = (struct cudaPointerAttributes){at < ARENA ? cudaMemoryTypeDevice : at < 2 * ARENA, 0, p, p};
  return 0;
}
int cuPointerGetAttribute(void** out, int attribute, void* p) { *out = p; return 0; }

/* The device. */
static __thread int current;
GIVE(cudaGetDeviceCount, int, setting("DRY_CUDA_DEVICES")) GIVE(cudaGetDevice, int, current)
GIVE(cudaDriverGetVersion, int, 13000) GIVE(cudaRuntimeGetVersion, int, 13000) GIVE(cuDriverGetVersion, int, 13000)
GIVE(cuDeviceGet, int, 0) GIVE(cuCtxGetDevice, int, current) GIVE(cuCtxGetCurrent, size_t, 1)
int cudaSetDevice(int device) { current = device; return 0; }
int cuDevicePrimaryCtxGetState(int device, int* flags, int* active) { *flags = 0, *active = 1; return 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp* p) {
  *p = (struct cudaDeviceProp){
    .name = "dry " NAME, .major = MAJOR, .minor = MINOR, .multiProcessorCount = SMS, .warpSize = 32,
    .totalGlobalMem = setting("DRY_CUDA_BYTES"), .l2CacheSize = L2 << 20, .memoryBusWidth = 5120,
    .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = SHARED << 10,
    .sharedMemPerMultiprocessor = (SHARED + 1) << 10, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
    .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535}};
  return 0;
}
int cudaDeviceGetAttribute(int* out, int attribute) {
  static const int known[256] = {
    [cudaDevAttrMaxThreadsPerBlock] = 1024, [cudaDevAttrWarpSize] = 32, [cudaDevAttrMultiProcessorCount] = SMS,
    [cudaDevAttrMaxGridDimX] = INT32_MAX, [cudaDevAttrMaxSharedMemoryPerBlock] = 48 << 10,
    [cudaDevAttrMaxSharedMemoryPerBlockOptin] = SHARED << 10, [cudaDevAttrMaxRegistersPerBlock] = 65536,
    [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = (SHARED + 1) << 10, [cudaDevAttrClockRate] = 1410000,
    [cudaDevAttrMemoryClockRate] = 1593000, [cudaDevAttrGlobalMemoryBusWidth] = 5120,
    [cudaDevAttrComputeCapabilityMajor] = MAJOR, [cudaDevAttrComputeCapabilityMinor] = MINOR};
  *out = known[attribute & 255];
  return 0;
}
int cuDeviceGetAttribute(int* out, int attribute) { return cudaDeviceGetAttribute(out, attribute); }
int cudaGetDriverEntryPointByVersion(char* name, void** f, int version, long flags, int* status) {
  *f = dlsym(RTLD_DEFAULT, name);
  if (status) *status = !*f;
  return 0;
}
int cuGetExportTable(void) { return cudaErrorNotSupported; }  /* NVRTC then does without the driver */
const char* cudaGetErrorString(void) { return "an error of the dry GPU"; }
const char* cudaGetErrorName(void) { return "dry"; }

/* Kernels, streams, events and graphs. */
int cudaFuncGetAttributes(struct cudaFuncAttributes* a) {
  *a = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32,
    .ptxVersion = 10 * MAJOR + MINOR, .binaryVersion = 10 * MAJOR + MINOR};
  return 0;
}
int cuFuncGetAttribute(int* out, int attribute) { *out = attribute == 0 ? 1024 : attribute == 4 ? 32 : 0; return 0; }
GIVE(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2) GIVE(cudaEventElapsedTime, float, 1)
int cudaDeviceGetStreamPriorityRange(int* low, int* high) { *low = 0, *high = -5; return 0; }
static size_t capture;
int cudaStreamBeginCapture(void) { capture = handle(); return 0; }
int cudaStreamEndCapture(void* stream, size_t* graph) { *graph = capture, capture = 0; return 0; }
int cudaStreamIsCapturing(void* stream, int* status) { *status = !!capture; return 0; }
int cudaStreamGetCaptureInfo(void* stream, int* status, size_t* id, size_t* graph) {
  if (id) *id = capture;
  if (graph) *graph = capture;
  return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(void* graph, void* nodes, size_t* count) { *count = 1; return 0; }
#define NEW(name) GIVE(name, size_t, handle())
NEW(cudaStreamCreateWithPriority) NEW(cudaStreamCreateWithFlags) NEW(cudaEventCreateWithFlags) NEW(cudaEventCreate)
NEW(cudaGraphInstantiateWithFlags) NEW(cuModuleLoad) NEW(cuModuleLoadData) NEW(cuModuleGetFunction)
NEW(cublasCreate_v2) NEW(cudnnCreate) NEW(cudnnCreateTensorDescriptor)

/* cuBLAS and cuDNN always have one algorithm to offer. */
int cublasLtMatmulAlgoGetHeuristic(void* h, void* op, void* a, void* b, void* c, void* d, void* wish,
                                   int most, void* found, int* count) { *count = 1; return 0; }
int cudnnBackendCreateDescriptor(int kind, size_t* out) { *out = handle(); return 0; }
int cudnnBackendGetAttribute(void* of, int name, int type, int64_t most, int64_t* count, int64_t* out) {
  enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23, PLAN_WORKSPACE = 402, HEURISTIC_RESULTS = 202 };
  if (count) *count = type == INT64 || (type == DESCRIPTOR && (most || name == HEURISTIC_RESULTS));
  if (out && type == INT64) *out = name == PLAN_WORKSPACE ? setting("DRY_CUDNN_WORKSPACE") : 0;
  if (out && type == INT32) *(int*)out = 0;
  return 0;
}
#define NO_SPACE(name, ...) int name(__VA_ARGS__, size_t* bytes) { *bytes = 0; return 0; }
#define SIX long a, long b, long c, long d, long e, long f
NO_SPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, SIX, long g, long h)
NO_SPACE(cudnnGetBatchNormalizationBackwardExWorkspaceSize, SIX, long g, long h, long i, long j)
NO_SPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, long a, long b, long c, long d, long e)
