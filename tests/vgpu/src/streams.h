// Streams that run behind the host.
//
// Nothing executes in real time. An operation is *scheduled* as soon as all that it depends on has been:
// that gives its start and end, which often lie in the future, and moves its data. It is *complete* once the
// clock has passed its end. Only a collective can stay unscheduled, until its last rank has arrived, and it
// holds back what is queued behind it. So the timeline is exact however late this process's threads wake.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "context.h"
#include "truth.h"

namespace vgpu {

struct Capture;

struct Mark {
  std::optional<Ns> at;  // when its stream passes it
  bool complete() const { return at && *at <= now(); }
};

struct Meeting {
  Ns all_arrived, end;
};
// Called with the time at which the stream got there, again and again until the other ranks have come.
using Attendance = std::function<std::optional<Meeting>(Ns arrival)>;

struct Op {
  enum Kind { kWork, kRecord, kWait, kCollective } kind;
  Activity activity = Activity::compute;
  Ns cost = 0;
  std::function<void()> effect;  // on memory
  std::shared_ptr<Mark> mark;
  std::function<Attendance()> launch;  // called for each launch, as a graph repeats its collectives
  Attendance attendance;
  Ns queued_at = 0;
  // For the profiler.
  const char* name = "";
  cudaMemcpyKind direction = cudaMemcpyDefault;
  size_t bytes = 0;
  bool pageable = false;
  uint32_t correlation = 0;
};

}  // namespace vgpu

struct CUstream_st {
  int device, id, priority;
  vgpu::Ns tail = 0;  // the end of what is scheduled
  std::deque<vgpu::Op> unscheduled;
  std::deque<vgpu::Ns> ends;  // of scheduled operations that may not be complete
  std::shared_ptr<vgpu::Capture> capture;
  int launching = 0;  // threads that wait for room
  vgpu::Ns latest_queued = 0;
};

namespace vgpu {

using Stream = CUstream_st;
using Lock = std::unique_lock<std::mutex>;

Lock lock_streams();  // guards every stream, event, graph and communicator of the process

Stream& new_stream(Lock& lock, int priority);
Stream& stream_of(Lock& lock, cudaStream_t handle);  // the null handle is the current device's default stream

cudaError_t enqueue(Lock& lock, Stream& stream, Op op);  // blocks while the launch queue is full
void pause_unlocked(Lock& lock, Ns moment);
void wait_for_launches(Lock& lock, Stream& stream);  // of other threads, that a full queue has blocked
std::shared_ptr<Mark> record_mark(Lock& lock, Stream& stream);
void wait_for(Lock& lock, std::shared_ptr<Mark> mark);
void wait_for_device(Lock& lock, int ordinal);

// For callers that do not hold the lock. A slow device stretches the cost.
cudaError_t launch_kernel(cudaStream_t handle, const char* name, double cost_ns, std::function<void()> effect = {});

}  // namespace vgpu
