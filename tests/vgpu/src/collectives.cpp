// NCCL's collectives, sends and receives. One ends when its last rank's stream has arrived, plus a transfer time.
#include <algorithm>
#include <cstring>
#include <utility>

#include "communicator.h"
#include "tracing.h"

using namespace vgpu;

namespace {

enum Kind { kAllReduce, kReduce, kBroadcast, kAllGather, kGather, kReduceScatter, kAllToAll, kSendRecv };

struct Call {
  Kind kind;
  ncclComm* comm;
  cudaStream_t stream;
  ncclDataType_t type;
  size_t count;  // as NCCL takes it
  const void* from;
  void* to;
  int root = 0;  // or the peer
  ncclRedOp_t op = ncclSum;
  bool sends = false;

  size_t bytes() const {
    const bool wide = type == ncclInt64 || type == ncclUint64 || type == ncclFloat64;
    const bool full = type == ncclInt32 || type == ncclUint32 || type == ncclFloat32;
    return count * (wide ? 8 : full ? 4 : type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1);
  }
  size_t input_bytes() const { return bytes() * (kind == kReduceScatter || kind == kAllToAll ? comm->size : 1); }
  bool moves_data() const { return input_bytes() <= settings().copy_limit; }

  Ns transfer_ns() const {  // of a ring
    const double peers = comm->size - 1;
    const double rounds = kind == kAllReduce ? 2 * peers / comm->size : kind == kReduce || kind == kBroadcast || kind == kSendRecv ? 1 : peers;
    return settings().nccl_latency_ns + bytes() * rounds / settings().nccl_bytes_per_ns;
  }

  Channel& channel() const {
    if (kind != kSendRecv) return comm->everyone;
    const auto [sender, receiver] = sends ? std::pair(comm->rank, root) : std::pair(root, comm->rank);
    const std::string name = comm->name + "." + std::to_string(sender) + "to" + std::to_string(receiver);
    return comm->pairs.try_emplace({root, sends}, name, 2, sends ? 0 : 1).first->second;
  }
};

template <class T>
void reduce_as(const Call& call, Channel& channel, size_t offset) {
  for (size_t index = 0; index < call.count; ++index) {
    const auto of = [&](int rank) { return reinterpret_cast<T*>(channel.note_of(rank).payload() + offset)[index]; };
    T value = of(0);
    for (int rank = 1; rank < call.comm->size; ++rank)
      value = call.op == ncclMax    ? std::max(value, of(rank))
              : call.op == ncclMin  ? std::min(value, of(rank))
              : call.op == ncclProd ? value * of(rank)
                                    : value + of(rank);
    static_cast<T*>(call.to)[index] = call.op == ncclAvg ? value / call.comm->size : value;
  }
}

void reduce(const Call& call, Channel& channel, size_t offset) {
  switch (call.type) {
    case ncclUint8: return reduce_as<uint8_t>(call, channel, offset);
    case ncclInt32: return reduce_as<int32_t>(call, channel, offset);
    case ncclInt64: return reduce_as<int64_t>(call, channel, offset);
    case ncclFloat32: return reduce_as<float>(call, channel, offset);
    case ncclFloat64: return reduce_as<double>(call, channel, offset);
    default: memcpy(call.to, channel.note_of(0).payload() + offset, call.bytes());
  }
}

void deliver(const Call& call, Channel& channel) {
  const size_t bytes = call.bytes(), own_part = call.comm->rank * bytes;
  switch (call.kind) {
    case kAllReduce: case kReduce: return reduce(call, channel, 0);
    case kReduceScatter: return reduce(call, channel, own_part);
    case kBroadcast: memcpy(call.to, channel.note_of(call.root).payload(), bytes); return;
    case kSendRecv: memcpy(call.to, channel.note_of(0).payload(), bytes); return;
    case kAllGather: case kGather: case kAllToAll:
      for (int rank = 0; rank < call.comm->size; ++rank)
        memcpy(static_cast<char*>(call.to) + rank * bytes,
               channel.note_of(rank).payload() + (call.kind == kAllToAll ? own_part : 0), bytes);
  }
}

// One launch of the calls that a group made on one stream. They proceed side by side.
class Launch {
 public:
  explicit Launch(const std::vector<Call>& calls) {
    for (const Call& call : calls) parts_.push_back({call, &call.channel(), call.channel().book()});
  }

  std::optional<Meeting> operator()(Ns arrival) {
    std::erase_if(parts_, [&](Part& part) { return attend(part, arrival); });
    if (!parts_.empty()) return std::nullopt;
    return Meeting{std::max(arrival, end_ - transfer_ns_), end_};
  }

 private:
  struct Part {
    Call call;
    Channel* channel;
    uint64_t number;
    bool arrived = false;
  };

  bool attend(Part& part, Ns arrival) {
    const Call& call = part.call;
    Channel& channel = *part.channel;
    if (call.comm->aborted) return end_ = std::max({end_, arrival, now()}), true;
    if (!channel.is_next(part.number)) return false;
    if (!std::exchange(part.arrived, true))
      channel.arrive(arrival, call.bytes() << 4 | call.kind, call.moves_data() ? call.from : nullptr, call.input_bytes());
    const std::optional<Ns> last = channel.last_arrival();
    if (!last) return false;
    if (call.to && call.moves_data()) deliver(call, channel);
    channel.finish(*last + call.transfer_ns());
    end_ = std::max(end_, *last + call.transfer_ns());
    transfer_ns_ += call.transfer_ns();
    return true;
  }

  std::vector<Part> parts_;
  Ns end_ = 0, transfer_ns_ = 0;
};

struct Group {
  int depth = 0;
  std::vector<Call> calls;
  std::vector<std::function<ncclResult_t()>> actions;
};

Group& group() {
  thread_local auto* own = new Group;
  return *own;
}

ncclResult_t launch(const std::vector<Call>& calls) {
  if (forked_after_init()) return ncclUnhandledCudaError;
  TracedCall traced(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_v11060);
  Lock lock = lock_streams();
  std::map<Stream*, std::vector<Call>> by_stream;
  for (const Call& call : calls) {
    const int before = std::exchange(current_device(), call.comm->device);
    by_stream[&stream_of(lock, call.stream)].push_back(call);
    current_device() = before;
  }
  for (auto& [stream, own] : by_stream)
    if (enqueue(lock, *stream, {.kind = Op::kCollective, .launch = [own = own] { return Launch(own); }, .name = "ncclDevKernel_Generic"}))
      return ncclUnhandledCudaError;
  return ncclSuccess;
}

ncclResult_t submit(const Call& call) {
  if (!group().depth) return launch({call});
  return group().calls.push_back(call), ncclSuccess;
}

}  // namespace

ncclResult_t vgpu::run_when_group_ends(std::function<ncclResult_t()> action) {
  if (!group().depth) return action();
  return group().actions.push_back(std::move(action)), ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++group().depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (!group().depth) return ncclInvalidUsage;
  if (--group().depth) return ncclSuccess;
  const Group ended = std::exchange(group(), {});
  for (const auto& action : ended.actions)
    if (const ncclResult_t result = action()) return result;
  return launch(ended.calls);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit({kAllReduce, comm, stream, type, count, from, to, 0, op});
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit({kReduce, comm, stream, type, count, from, comm->rank == root ? to : nullptr, root, op});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit({kReduceScatter, comm, stream, type, count, from, to, 0, op});
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit({kBroadcast, comm, stream, type, count, comm->rank == root ? from : nullptr, to, root});
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return submit({kAllGather, comm, stream, type, count, from, to});
}

ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit({kGather, comm, stream, type, count, from, comm->rank == root ? to : nullptr, root});
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return submit({kAllToAll, comm, stream, type, count, from, to});
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return submit({kSendRecv, comm, stream, type, count, from, nullptr, peer, ncclSum, true});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return submit({kSendRecv, comm, stream, type, count, nullptr, to, peer});
}

// The factor is left out.
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void*, ncclDataType_t, ncclScalarResidence_t, ncclComm_t) {
  return *op = ncclSum, ncclSuccess;
}
ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }
