// A GPU whose kernels do nothing. Preloaded under a CUDA build of PyTorch, it answers for the CUDA
// runtime, the driver, cuBLAS, cuDNN and NCCL. So PyTorch's own CUDA code runs: its choice of
// kernels, its temporaries, its streams, its caching allocator and its process groups. There are no
// values and no kernel times, and of cuDNN's workspaces only that of attention.
//
// A function declares only as many of its parameters as it reads, and 0 means success.
#include <cudnn_version.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <mutex>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace {

using Handle = uintptr_t;  // Also an address on the device.

size_t Setting(const char* name, size_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoull(text, nullptr, 10) : otherwise;
}

// The defaults are those of an H100 80GB.
const size_t kTotalBytes = Setting("NULL_GPU_BYTES", 85'029'158'912);
const size_t kContextBytes = Setting("NULL_GPU_CONTEXT_BYTES", 750'000'000);
const int kCapability = static_cast<int>(Setting("NULL_GPU_CAPABILITY", 90));
constexpr int kCudaVersion = 13000, kMultiprocessors = 132, kMaxThreads = 1024, kWarpSize = 32;
constexpr int kRegisters = 65536, kSharedBytes = 48 << 10, kMaxSharedBytes = 227 << 10;
constexpr Handle kFirstAddress = Handle{1} << 60;  // No address on the host is this high.
constexpr size_t kPageBytes = 2 << 20;

std::atomic<Handle> next_address = kFirstAddress, next_handle = 0x1000;
std::atomic<int64_t> launches = 0, host_waits = 0;
std::atomic<bool> is_busy = false;
thread_local int last_error = 0, current_device = 0;

// Never destroyed, since PyTorch frees memory while the process exits.
struct Memory {
  std::mutex mutex;
  std::map<Handle, size_t> on_device, pinned;  // Sizes by address.
  size_t used_bytes = kContextBytes;
}& memory = *new Memory;

template <typename T, typename Value>
int Answer(T* out, Value value) {
  *out = static_cast<T>(value);
  return 0;
}

int Succeed() { return 0; }
int Wait() { return ++host_waits, 0; }
int NewHandle(Handle* handle) { return Answer(handle, next_handle += 16); }
size_t InPages(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }
Handle NewAddresses(size_t bytes) { return next_address.fetch_add(InPages(bytes) + kPageBytes); }
bool IsOnDevice(const void* at) { return reinterpret_cast<Handle>(at) >= kFirstAddress; }

bool IsPinned(const void* at) {
  const std::scoped_lock lock(memory.mutex);
  const auto address = reinterpret_cast<Handle>(at);
  const auto next = memory.pinned.upper_bound(address);
  return next != memory.pinned.begin() &&
         address < std::prev(next)->first + std::prev(next)->second;
}

int Allocate(Handle* at, size_t bytes) {
  const std::scoped_lock lock(memory.mutex);
  if (memory.used_bytes + InPages(bytes) > kTotalBytes) return cudaErrorMemoryAllocation;
  *at = NewAddresses(bytes);
  memory.used_bytes += memory.on_device[*at] = InPages(bytes);
  return 0;
}

int Release(Handle at) {
  const std::scoped_lock lock(memory.mutex);
  if (auto entry = memory.on_device.extract(at)) memory.used_bytes -= entry.mapped();
  return 0;
}

// What a thread has described to cuDNN. Where attention's heads share keys and values, backward
// sums their gradients over those heads. The terms, in 16 bits, are that graph's workspace.
thread_local struct {
  std::map<Handle, std::vector<int64_t>> shapes;
  std::vector<int64_t> terms;                      // Of the last sum.
  int64_t next_workspace = 0, last_workspace = 0;  // Of the graph in the making, and the last one.
} described;

// NCCL's. Its name is the same on all of its ranks.
struct Communicator {
  std::string name;
  int rank = 0, size = 0;
  int splits = 0;
};
constexpr int kNcclInvalidUsage = 5;
struct UniqueId {
  char text[128];
};

// Each call of NCCL becomes a line of the file in NULL_GPU_NCCL_CALLS.
template <typename... Words>
int Note(const Words&... words) {
  if (const char* path = std::getenv("NULL_GPU_NCCL_CALLS")) {
    std::ofstream file(path, std::ios::app);
    ((file << words << ' '), ...) << '\n';
  }
  return 0;
}

template <typename... Words>
int Communicate(const char* what, const Communicator* on, const Words&... words) {
  ++launches;
  return Note(what, on->name, on->rank, words...);
}

}  // namespace

extern "C" {

// For tests. The host waits when it synchronizes, or copies with memory that is not pinned.
// While the device is set to be busy, no event has happened, as if the host were far ahead of it.
void null_gpu_set_busy(bool busy) { is_busy = busy; }
int64_t null_gpu_launches() { return launches; }
int64_t null_gpu_host_waits() { return host_waits; }
int null_gpu_launch() { return ++launches, 0; }

// They share the memory. It is read late, so that a forked rank can set it.
int cudaGetDeviceCount(int* count) { return Answer(count, Setting("NULL_GPU_COUNT", 1)); }
int cudaGetDevice(int* device) { return Answer(device, current_device); }
int cudaSetDevice(int device) { return Answer(&current_device, device); }
int cudaDriverGetVersion(int* version) { return Answer(version, kCudaVersion); }
int cuDriverGetVersion(int* version) { return Answer(version, kCudaVersion); }
int cudaRuntimeGetVersion(int* version) { return Answer(version, kCudaVersion); }

int cudaGetDeviceProperties(cudaDeviceProp* p) {
  *p = {};
  const char* name = std::getenv("NULL_GPU_NAME");
  std::string_view(name != nullptr ? name : "NVIDIA H100 80GB HBM3")
      .copy(p->name, sizeof p->name - 1);
  p->totalGlobalMem = kTotalBytes;
  p->major = kCapability / 10;
  p->minor = kCapability % 10;
  p->multiProcessorCount = kMultiprocessors;
  p->warpSize = kWarpSize;
  p->l2CacheSize = 50 << 20;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = kMaxThreads;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = 2 * kMaxThreads;
  p->maxBlocksPerMultiProcessor = 32;
  p->maxGridSize[0] = INT32_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = UINT16_MAX;
  p->sharedMemPerBlock = kSharedBytes;
  p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = kMaxSharedBytes;
  p->regsPerBlock = p->regsPerMultiprocessor = kRegisters;
  return 0;
}

int cudaDeviceGetAttribute(int* value, cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return Answer(value, kCapability / 10);
    case cudaDevAttrComputeCapabilityMinor:
      return Answer(value, kCapability % 10);
    case cudaDevAttrMultiProcessorCount:
      return Answer(value, kMultiprocessors);
    case cudaDevAttrMaxGridDimX:
      return Answer(value, INT32_MAX);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return Answer(value, kSharedBytes);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return Answer(value, kMaxSharedBytes);
    case cudaDevAttrWarpSize:
      return Answer(value, kWarpSize);
    case cudaDevAttrMaxRegistersPerBlock:
      return Answer(value, kRegisters);
    default:
      return Answer(value, kMaxThreads);
  }
}

int cuDeviceGetAttribute(int* value, cudaDeviceAttr which) {
  const bool is_feature = which > cudaDevAttrMaxSharedMemoryPerBlockOptin;
  return is_feature ? Answer(value, 0) : cudaDeviceGetAttribute(value, which);
}
int cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  return Answer(least, 0) + Answer(most, -5);
}
int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* is_active) {
  return Answer(flags, 0) + Answer(is_active, 1);
}
int cuCtxGetCurrent(Handle* context) { return Answer(context, 16); }
int cuDeviceGet(int* device, int ordinal) { return Answer(device, ordinal); }

int cudaGetDriverEntryPoint(const char* name, void** function, uint64_t /*flags*/, int* status) {
  Dl_info own;
  dladdr(reinterpret_cast<void*>(Succeed), &own);
  *function = dlsym(dlopen(own.dli_fname, RTLD_LAZY), name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(Succeed);
  return status != nullptr ? Answer(status, 0) : 0;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                     uint64_t flags, int* status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

// A newer PyTorch's expandable segments ask NVML about the links between nodes.
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(int* count) { return cudaGetDeviceCount(count); }
int nvmlDeviceGetHandleByPciBusId_v2(Handle /*bus*/, Handle* device) { return NewHandle(device); }
int nvmlDeviceGetGpuFabricInfoV() { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 0; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 0; }
int nvmlDeviceGetComputeRunningProcesses(Handle /*device*/, int* count) { return Answer(count, 0); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return Answer(version, kCudaVersion); }

int cudaPeekAtLastError() { return last_error; }
int cudaGetLastError() { return std::exchange(last_error, 0); }
const char* cudaGetErrorString(int error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "error";
}
const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cudaMalloc(Handle* at, size_t bytes) { return last_error = Allocate(at, bytes); }
int cudaFree(Handle at) { return Release(at); }
int cuMemCreate(Handle* handle, size_t bytes) { return Allocate(handle, bytes); }
int cuMemRelease(Handle handle) { return Release(handle); }
int cuMemAddressReserve(Handle* at, size_t bytes) { return Answer(at, NewAddresses(bytes)); }
int cuMemGetAllocationGranularity(size_t* bytes) { return Answer(bytes, kPageBytes); }
int cudaGetSymbolAddress(Handle* at) { return Answer(at, kFirstAddress); }
int cudaMemGetInfo(size_t* free, size_t* total) {
  return Answer(free, kTotalBytes - memory.used_bytes) + Answer(total, kTotalBytes);
}

int cudaHostAlloc(void** at, size_t bytes) {
  const std::scoped_lock lock(memory.mutex);
  *at = std::calloc(bytes, 1);
  memory.pinned[reinterpret_cast<Handle>(*at)] = bytes;
  return 0;
}
int cudaFreeHost(void* at) {
  const std::scoped_lock lock(memory.mutex);
  memory.pinned.erase(reinterpret_cast<Handle>(at));
  std::free(at);
  return 0;
}
int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* at) {
  *attributes = {};
  if (IsOnDevice(at)) attributes->type = cudaMemoryTypeDevice;
  if (IsPinned(at)) attributes->type = cudaMemoryTypeHost;
  return 0;
}

// Whatever is read from the device is zeros. Large pinned buffers stay untouched, and so unmapped.
int cudaMemcpyAsync(void* to, const void* from, size_t bytes) {
  if (!IsOnDevice(to) && !IsOnDevice(from)) std::memmove(to, from, bytes);
  if (!IsOnDevice(to) && IsOnDevice(from)) {
    const bool is_pinned = IsPinned(to);
    std::memset(to, 0, is_pinned ? std::min<size_t>(bytes, 4096) : bytes);
    host_waits += is_pinned ? 0 : 1;
  }
  // The driver stages a small copy.
  if (IsOnDevice(to) && !IsOnDevice(from) && !IsPinned(from) && bytes > (64 << 10)) ++host_waits;
  return null_gpu_launch();
}
int cudaMemcpy(void* to, const void* from, size_t bytes) {
  return cudaMemcpyAsync(to, from, bytes) + Wait();
}

// All work is done as soon as it is queued.
int cudaStreamCreate(Handle* stream) { return NewHandle(stream); }
int cudaStreamCreateWithPriority(Handle* stream) { return NewHandle(stream); }
int cudaStreamGetPriority(Handle /*stream*/, int* priority) { return Answer(priority, 0); }
int cudaStreamIsCapturing(Handle /*stream*/, int* status) { return Answer(status, 0); }
int cudaStreamGetCaptureInfo(Handle /*stream*/, int* status) { return Answer(status, 0); }
int cudaStreamSynchronize() { return Wait(); }
int cudaDeviceSynchronize() { return Wait(); }
int cudaEventSynchronize() { return Wait(); }
int cudaEventQuery() { return is_busy ? cudaErrorNotReady : 0; }
int cudaEventCreate(Handle* event) { return NewHandle(event); }
int cudaEventCreateWithFlags(Handle* event) { return NewHandle(event); }
// Not 0, since autotuners divide by it.
int cudaEventElapsedTime(float* milliseconds) { return Answer(milliseconds, 10); }

Handle __cudaRegisterFatBinary() { return next_handle += 16; }
int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kMaxThreads;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = kCapability;
  return 0;
}
int cuModuleLoadData(Handle* module) { return NewHandle(module); }
int cuModuleGetFunction(Handle* function) { return NewHandle(function); }
int cuFuncGetAttribute(int* value, int which) {
  constexpr int kThreadsPerBlock = 0, kRegistersPerThread = 4;
  if (which == kThreadsPerBlock) return Answer(value, kMaxThreads);
  return Answer(value, which == kRegistersPerThread ? 32 : 0);
}
int cuPointerGetAttribute(Handle* value, int /*which*/, Handle at) { return Answer(value, at); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  return Answer(blocks, 2);
}

// cuBLAS and cuDNN have one algorithm for everything.
int cublasCreate_v2(Handle* handle) { return NewHandle(handle); }
int cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, int,
                                   Handle, int* found) {
  return Answer(found, 1);
}
size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return kCudaVersion; }
int cudnnGetProperty(int part, int* value) {
  constexpr int kParts[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
  return Answer(value, kParts[part]);
}
int cudnnCreate(Handle* handle) { return NewHandle(handle); }
int cudnnBackendCreateDescriptor(int /*type*/, Handle* handle) { return NewHandle(handle); }
int cudnnBackendSetAttribute(Handle descriptor, int name, int /*type*/, int64_t count,
                             const int64_t* values) {
  constexpr int kOpsOfGraph = 801, kShape = 902, kTermsOfSum = 1610, kResultOfSum = 1611;
  auto& [shapes, terms, next_workspace, last_workspace] = described;
  if (name == kShape) shapes[descriptor].assign(values, values + count);
  if (name == kTermsOfSum) terms = shapes[*values];
  if (name == kResultOfSum && terms.size() == 4 && shapes[*values].at(1) < terms[1]) {
    next_workspace += std::reduce(terms.begin(), terms.end(), int64_t{2}, std::multiplies());
  }
  if (name == kOpsOfGraph) last_workspace = std::exchange(next_workspace, 0);
  return 0;
}
int cudnnBackendGetAttribute(Handle /*descriptor*/, int name, int type, int64_t wanted,
                             int64_t* count, void* values) {
  constexpr int kInt64 = 3, kDescriptor = 15, kInt32 = 23, kWorkspaceOfPlan = 402;
  const bool is_number = (type == kInt64 || type == kInt32) && wanted == 1;
  if (is_number) std::memset(values, 0, type == kInt64 ? sizeof(int64_t) : sizeof(int32_t));
  if (name == kWorkspaceOfPlan) Answer(static_cast<int64_t*>(values), described.last_workspace);
  return count != nullptr ? Answer(count, is_number || type == kDescriptor) : 0;
}
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle, Handle, Handle, Handle, Handle,
                                                             Handle, Handle, Handle,
                                                             size_t* bytes) {
  return Answer(bytes, 0);
}
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle, Handle, Handle, Handle, Handle,
                                                      Handle, Handle, Handle, Handle, Handle,
                                                      size_t* bytes) {
  return Answer(bytes, 0);
}
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle, Handle, Handle, Handle, Handle,
                                                         size_t* bytes) {
  return Answer(bytes, 0);
}

// NCCL moves no data and its collectives wait for no rank. Its calls are noted, for a test to match
// them.
int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  (std::to_string(getpid()) + "-" + std::to_string(next_handle += 16))
      .copy(id->text, sizeof *id - 1);
  return 0;
}
int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank) {
  *made = new Communicator{id.text, rank, size};
  return Note("init", id.text, rank, size);
}
// A rank that is in no part has a negative color, and `key` is a rank's place in its part. Only the
// other ranks can tell the part's size, so here they meet, in a file beside the one for the calls.
int ncclCommSplit(Communicator* whole, int color, int key, Communicator** part) {
  const char* calls = std::getenv("NULL_GPU_NCCL_CALLS");
  if (calls == nullptr) return kNcclInvalidUsage;
  const std::string split = whole->name + "." + std::to_string(whole->splits++);
  const auto path = std::filesystem::path(calls).replace_filename(split);
  std::ofstream(path, std::ios::app) << color << '\n';
  std::vector<int> colors;
  for (int tries = 0; std::ssize(colors) < whole->size; ++tries) {
    if (tries == 6000) return kNcclInvalidUsage;
    usleep(10'000);
    std::ifstream file(path);
    colors.assign(std::istream_iterator<int>(file), {});
  }
  const auto size = static_cast<int>(std::ranges::count(colors, color));
  *part = color < 0 ? nullptr : new Communicator{split + "." + std::to_string(color), key, size};
  Note("split", whole->name, whole->rank);
  return color < 0 ? 0 : Note("init", (*part)->name, key, size);
}
int ncclCommCount(Communicator* of, int* size) { return Answer(size, of->size); }
int ncclCommUserRank(Communicator* of, int* rank) { return Answer(rank, of->rank); }
int ncclCommGetAsyncError(Handle /*communicator*/, int* error) { return Answer(error, 0); }
int ncclGroupStart() { return Note("start"); }
int ncclGroupEnd() { return Note("end"); }
int ncclSend(Handle, size_t count, int type, int peer, Communicator* on) {
  return Communicate("send", on, peer, count, type);
}
int ncclRecv(Handle, size_t count, int type, int peer, Communicator* on) {
  return Communicate("receive", on, peer, count, type);
}
int ncclAllReduce(Handle, Handle, size_t count, int type, int op, Communicator* on) {
  return Communicate("all_reduce", on, count, type, op);
}
int ncclReduceScatter(Handle, Handle, size_t count, int type, int op, Communicator* on) {
  return Communicate("reduce_scatter", on, count, type, op);
}
int ncclReduce(Handle, Handle, size_t count, int type, int op, int root, Communicator* on) {
  return Communicate("reduce", on, count, type, op, root);
}
int ncclAllGather(Handle, Handle, size_t count, int type, Communicator* on) {
  return Communicate("all_gather", on, count, type);
}
int ncclAlltoAll(Handle, Handle, size_t count, int type, Communicator* on) {
  return Communicate("all_to_all", on, count, type);
}
int ncclBcast(Handle, size_t count, int type, int root, Communicator* on) {
  return Communicate("broadcast", on, count, type, root);
}
int ncclBroadcast(Handle from, Handle, size_t count, int type, int root, Communicator* on) {
  return ncclBcast(from, count, type, root, on);
}

}  // extern "C"
