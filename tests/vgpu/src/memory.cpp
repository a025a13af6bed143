// The runtime API's memory. Device memory is host memory, so copies are real.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "graphs.h"
#include "tracing.h"

using namespace vgpu;

namespace {

struct Block {
  size_t bytes;
  cudaMemoryType type;
  int device;
};

std::map<const char*, Block>& blocks() {
  static auto* by_start = new std::map<const char*, Block>;
  return *by_start;
}

Block block_at(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  auto after = blocks().upper_bound(address);
  if (after != blocks().begin() && (--after, address < after->first + after->second.bytes)) return after->second;
  return {0, cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
}

// The driver maps or unmaps each page, while the caller waits.
void pay_for_mapping(Lock& lock, size_t bytes) {
  constexpr double kBytesPerNs = 2000;
  lock.unlock();
  pause_until(now() + settings().malloc_ns + bytes / kBytesPerNs);
  lock.lock();
}

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  VGPU_TRY(refuse_during_capture());
  Tenant& tenant = context(current_device());
  const size_t charged = type == cudaMemoryTypeDevice ? bytes : 0;
  *pointer = nullptr;
  if (!bytes) return cudaSuccess;
  if (device(physical(current_device())).used_bytes() + charged > settings().memory_bytes)
    return fail(cudaErrorMemoryAllocation);
  // Pages that nothing writes cost nothing.
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  if (charged) madvise(memory, bytes, MADV_DONTFORK);
  tenant.memory_bytes += charged;
  blocks()[static_cast<char*>(*pointer = memory)] = {bytes, type, current_device()};
  pay_for_mapping(lock, bytes);
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  context(current_device());
  if (!pointer) return cudaSuccess;
  VGPU_TRY(refuse_during_capture());
  const auto node = blocks().extract(static_cast<char*>(pointer));
  if (!node) return fail(cudaErrorInvalidValue);
  const Block& block = node.mapped();
  wait_for_device(lock, block.device);
  if (block.type == cudaMemoryTypeDevice) context(block.device).memory_bytes -= block.bytes;
  munmap(pointer, block.bytes);
  pay_for_mapping(lock, block.bytes);
  return cudaSuccess;
}

Op copy_op(void* to, const void* from, size_t bytes, const Block& target, const Block& source) {
  const Settings& s = settings();
  const bool on_device = target.type == cudaMemoryTypeDevice && source.type == cudaMemoryTypeDevice;
  const double speed = !target.bytes || !source.bytes   ? s.pageable_bytes_per_ns
                       : !on_device                     ? s.pcie_bytes_per_ns
                       : target.device != source.device ? s.nccl_bytes_per_ns
                                                        : s.memory_bytes_per_ns / 2;
  Op op{.kind = Op::kWork, .activity = Activity::copy, .cost = s.kernel_ns + Ns(bytes / speed), .bytes = bytes};
  op.pageable = !target.bytes || !source.bytes;
  op.direction = on_device                             ? cudaMemcpyDeviceToDevice
                 : target.type == cudaMemoryTypeDevice ? cudaMemcpyHostToDevice
                                                       : cudaMemcpyDeviceToHost;
  constexpr size_t kHostCopyLimit = 4 << 20;  // moving more would take this process longer than the copy is to last
  if (bytes <= (on_device ? s.copy_limit : kHostCopyLimit)) op.effect = [=] { memmove(to, from, bytes); };
  return op;
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaMalloc_v3020);
  return allocate(pointer, bytes, cudaMemoryTypeDevice);
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return allocate(pointer, bytes, cudaMemoryTypeHost); }
cudaError_t cudaFree(void* pointer) {
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaFree_v3020);
  return release(pointer);
}
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  blocks()[static_cast<char*>(pointer)] = {bytes, cudaMemoryTypeHost, current_device()};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  return blocks().erase(static_cast<char*>(pointer)) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  const Block block = block_at(pointer);
  void* address = const_cast<void*>(pointer);
  *attributes = {block.type, block.device, block.bytes ? address : nullptr,
                 block.type == cudaMemoryTypeDevice ? nullptr : address};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  VGPU_ENTER();
  context(current_device());
  *total = settings().memory_bytes;
  *free = *total - std::min(*total, device(physical(current_device())).used_bytes());
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  VGPU_ENTER();
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020);
  constexpr size_t kStagedBytes = 64 << 10;
  Lock lock = lock_streams();
  Stream& stream = stream_of(lock, handle);
  const Block target = block_at(to), source = block_at(from);
  Op op = copy_op(to, from, bytes, target, source);
  // Pageable memory is the caller's again on return. So a small source is staged, and any other copy blocks.
  bool blocks_host = !target.bytes || !source.bytes;
  if (target.bytes && !source.bytes && bytes <= kStagedBytes) {
    const auto* first = static_cast<const char*>(from);
    op.effect = [to, staged = std::vector(first, first + bytes)] { memcpy(to, staged.data(), staged.size()); };
    blocks_host = false;
  }
  if (blocks_host && target.bytes && !stream.capture) {  // the stream has no work while the host stages a large source
    const Ns on_the_link = settings().kernel_ns + Ns(bytes / settings().pcie_bytes_per_ns);
    wait_for(lock, record_mark(lock, stream));
    pause_unlocked(lock, now() + std::max<Ns>(0, op.cost - on_the_link));
    op.cost = std::min(op.cost, on_the_link);
  }
  VGPU_TRY(enqueue(lock, stream, std::move(op)));
  if (blocks_host && !stream.capture) wait_for(lock, record_mark(lock, stream));
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  VGPU_TRY(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t handle) {
  return launch_kernel(handle, "vgpu_memset", settings().kernel_ns + bytes / settings().memory_bytes_per_ns, [=] {
    if (bytes <= settings().copy_limit) memset(to, value, bytes);
  });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }
